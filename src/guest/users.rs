//! The image's users, as they were before any agent could edit them.

use std::io;

use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

#[derive(Default)]
pub struct Users {
    passwd: String,
    group: String,
}

#[derive(Clone)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    groups: Vec<Gid>,
    pub home: String,
}

impl Users {
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// Reads `user` or `user:group` as Docker does. Either can be a name or a number.
    pub fn find(&self, wanted: &str) -> io::Result<User> {
        let (user, group) = wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let unknown = || io::Error::other(format!("the image has no user {wanted:?}"));
        let account = find_record(&self.passwd, user);
        let uid = id_of(user, account.as_deref()).ok_or_else(unknown)?;
        let field = |index: usize| account.as_ref()?.get(index).copied();
        let home = field(5).unwrap_or(if uid == 0 { "/root" } else { "/" }).to_owned();
        if let Some(group) = group {
            let gid = id_of(group, find_record(&self.group, group).as_deref()).ok_or_else(unknown)?;
            return Ok(User { uid, gid, groups: Vec::new(), home });
        }
        let gid = field(3).and_then(parse_id).unwrap_or(0);
        let groups = field(0).map(|name| self.groups_of(name)).unwrap_or_default();
        Ok(User { uid, gid, groups, home })
    }

    fn groups_of(&self, name: &str) -> Vec<Gid> {
        let has_member = |group: &Vec<&str>| group.get(3).is_some_and(|list| list.split(',').any(|it| it == name));
        records(&self.group).filter(has_member).filter_map(|group| parse_id(group[2])).map(Gid::from_raw).collect()
    }
}

fn records(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() > 2)
}

fn find_record<'a>(file: &'a str, name_or_id: &str) -> Option<Vec<&'a str>> {
    records(file).find(|fields| fields[0] == name_or_id || fields[2] == name_or_id)
}

fn id_of(name_or_id: &str, record: Option<&[&str]>) -> Option<u32> {
    let id = record.map_or(name_or_id, |fields| fields[2]);
    // An image without /etc/passwd still has root.
    parse_id(id).or((id == "root").then_some(0))
}

/// The highest number means "no change" to the kernel.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

impl User {
    /// For good. Only a child may call it.
    pub fn become_it(&self) -> io::Result<()> {
        set_thread_groups(&self.groups)?;
        set_thread_gid(Gid::from_raw(self.gid))?;
        Ok(set_thread_uid(Uid::from_raw(self.uid))?)
    }

    /// Runs `work` with this user's rights to files, and not with root's.
    pub fn with_file_rights<T>(&self, work: impl FnOnce() -> T) -> T {
        set_file_identity(self.uid, self.gid, &self.groups);
        let result = work();
        set_file_identity(0, 0, &[]);
        result
    }
}

fn set_file_identity(uid: u32, gid: u32, groups: &[Gid]) {
    let _ = set_thread_groups(groups);
    // SAFETY: no memory is involved.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
    // A change of identity resets this to the machine's default.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
}
