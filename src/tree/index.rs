//! Reads which paths git tracks out of its index, since an image can have a repository and no git.
//!
//! The format is in gitformat-index(5).

const STAT_BYTES: usize = 40;
const EXTENDED_FLAG: u16 = 0x4000;
/// SHA-1 and SHA-256. The index does not say which it uses.
const ID_BYTES: [usize; 2] = [20, 32];

pub struct Index {
    pub paths: Vec<Vec<u8>>,
    /// The file beside it that holds the rest of a split index.
    pub shared: Option<String>,
}

/// `None` if it is no index that git would read.
pub fn read(index: &[u8]) -> Option<Index> {
    ID_BYTES.into_iter().find_map(|id_bytes| read_with(index, id_bytes))
}

fn read_with(index: &[u8], id_bytes: usize) -> Option<Index> {
    let mut rest = Reader(index.strip_prefix(b"DIRC")?);
    let version = rest.u32().filter(|version| (2..=4).contains(version))?;
    let mut paths = Vec::new();
    let mut path = Vec::new();
    for _ in 0..rest.u32()? {
        let left_before = rest.0.len();
        rest.take(STAT_BYTES + id_bytes)?;
        let flags = u16::from_be_bytes(rest.take(2)?.try_into().ok()?);
        if flags & EXTENDED_FLAG != 0 {
            rest.take(2)?;
        }
        // Version 4 stores how much of the previous path to drop, and has no padding.
        let kept = if version == 4 { path.len().checked_sub(rest.varint()?)? } else { 0 };
        path.truncate(kept);
        path.extend(rest.until_nul()?);
        if version < 4 {
            let size = left_before - rest.0.len();
            rest.take(size.next_multiple_of(8) - size)?;
        }
        if usize::from(flags & 0xfff) != path.len().min(0xfff) {
            return None;
        }
        paths.push(path.clone());
    }
    let mut shared = None;
    // The last bytes are a checksum.
    while rest.0.len() > id_bytes {
        let name = rest.take(4)?;
        let size = rest.u32()?;
        let extension = rest.take(size as usize)?;
        if name == b"link" {
            shared = Some(format!("sharedindex.{}", hex::encode(extension.get(..id_bytes)?)));
        }
    }
    Some(Index { paths, shared })
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.take(4)?.try_into().ok()?))
    }

    fn until_nul(&mut self) -> Option<&'a [u8]> {
        let text = self.take(memchr::memchr(0, self.0)?)?;
        self.take(1)?;
        Some(text)
    }

    /// Seven bits a byte, and each continuation adds one.
    fn varint(&mut self) -> Option<usize> {
        let mut value = 0_usize;
        loop {
            let byte = self.take(1)?[0];
            value |= usize::from(byte & 0x7f);
            if byte & 0x80 == 0 {
                return Some(value);
            }
            value = value.checked_add(1)?.checked_mul(128)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::process::Command;

    use super::*;

    #[test]
    fn every_kind_of_index_that_git_writes_is_read() {
        let long = format!("b/{}", "x".repeat(200));
        let names = ["a", &long, "b/y", "c d"];
        let cases = [
            ("sha1", "update-index --index-version=2"),
            ("sha1", "update-index --skip-worktree a"),
            ("sha1", "update-index --index-version=4"),
            ("sha1", "update-index --split-index"),
            ("sha256", "write-tree"),
        ];
        for (hash, change) in cases {
            let root = tempfile::tempdir().unwrap();
            fs::create_dir(root.path().join("b")).unwrap();
            for name in names {
                fs::write(root.path().join(name), "").unwrap();
            }
            for command in [&format!("init --object-format={hash}"), "add .", change] {
                let output = Command::new("git").args(command.split(' ')).current_dir(&root).output().unwrap();
                assert!(output.status.success(), "{command}");
            }
            let open = |name: &str| read(&fs::read(root.path().join(".git").join(name)).unwrap()).unwrap();
            let index = open("index");
            let shared = index.shared.iter().flat_map(|name| open(name).paths);
            let paths: BTreeSet<_> = shared.chain(index.paths).filter(|path| !path.is_empty()).collect();
            assert_eq!(paths, names.map(|name| name.as_bytes().to_vec()).into(), "{change}");
        }
        assert!(read(b"DIRC\0\0\0\x02\xff\xff\xff\xff").is_none());
    }
}
