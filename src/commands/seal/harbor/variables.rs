//! A task's `env` tables. Harbor fills in `${NAME}` from the host, where a task could name the API key; here a value
//! only ever comes from `--task-var`.

use anyhow::{Result, bail};

use crate::contract::Variables;

pub fn fill_in(env: &Variables, given: &[(String, String)]) -> Result<Variables> {
    let mut filled = Variables::new();
    for (name, value) in env {
        filled.insert(name.clone(), resolve(value, given)?.to_owned());
    }
    Ok(filled)
}

/// As in Harbor, only a whole value is a template: `${NAME}` or `${NAME:-default}`.
fn resolve<'a>(value: &'a str, given: &'a [(String, String)]) -> Result<&'a str> {
    let Some(template) = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')) else { return Ok(value) };
    let (name, default) = match template.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (template, None),
    };
    if name.is_empty() || name.contains(['}', ':']) {
        return Ok(value);
    }
    if let Some((_, value)) = given.iter().rfind(|(given, _)| given == name) {
        return Ok(value);
    }
    match default {
        Some(default) => Ok(default),
        None => bail!("it asks for this machine's ${{{name}}}, which seal never reads; pass --task-var {name}=VALUE"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_value_is_filled_in_and_never_from_the_host() {
        let given = [("A".to_owned(), "a".to_owned())];
        let cases = [
            ("plain", Some("plain")),
            ("${A}", Some("a")),
            ("${A:-other}", Some("a")),
            ("${PATH:-other}", Some("other")),
            ("${PATH:-}", Some("")),
            ("${PATH}", None),
            ("$A", Some("$A")),
            ("/bin:${A}", Some("/bin:${A}")),
            ("${A}/${A}", Some("${A}/${A}")),
        ];
        for (value, expected) in cases {
            assert_eq!(resolve(value, &given).ok(), expected, "{value}");
        }
    }
}
