//! `instruction.md`, as Harbor shows it to an agent.

use crate::commands::seal::files::with_unix_line_ends;

/// Without the leading comments that mark it as benchmark data, and the blank lines after them.
pub fn as_shown(text: &str) -> String {
    let text = with_unix_line_ends(text);
    let lines = text.split_inclusive('\n').skip_while(|line| is_canary(line.trim()));
    lines.skip_while(|line| line.trim().is_empty()).collect()
}

fn is_canary(line: &str) -> bool {
    let is_comment = line.starts_with('#') || (line.starts_with("<!--") && line.ends_with("-->"));
    is_comment && line.to_lowercase().contains("canary")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_leading_canary_comments_go() {
        let cases = [
            ("Fix it\n", "Fix it\n"),
            ("<!-- a CANARY -->\r\n  # canary 2\r\n\r\n \nFix\r\nit", "Fix\nit"),
            ("\n# canary\nFix it", "# canary\nFix it"),
            ("# Title\n<!-- canary -->\n", "# Title\n<!-- canary -->\n"),
            ("Feed the canary\n", "Feed the canary\n"),
            ("<!-- canary\n-->\n", "<!-- canary\n-->\n"),
        ];
        for (text, shown) in cases {
            assert_eq!(as_shown(text), shown);
        }
    }
}
