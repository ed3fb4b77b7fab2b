//! How bound and unbound trials differ, as one value. `docs/wire.md` has the same table.

/// A request with `exchange` is bound: it is Assay's, and keeps Assay's strict rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rules {
    /// A `repository` agent's working copy is `/workspace`, with `/cache` beside it.
    pub edits_workspace: bool,
    pub tree: TreeRules,
    /// `candidate_files/` has the whole final tree, not only what changed.
    pub returns_every_file: bool,
    /// An empty answer of the `completion` agent changes nothing, and is no mistake.
    pub accepts_empty_answer: bool,
    /// A call that gave nothing is sent again, unless the agent is `completion`.
    pub resends: bool,
    /// An interrupted trial goes on from its journal.
    pub continues: bool,
    /// A model's harmless habits cost it nothing: a message without a tool call, a full disk, a sloppy argument.
    pub forgives: bool,
}

/// What the final tree may hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TreeRules {
    /// Text files only, and nothing is ignored but Python's caches.
    Strict,
    /// The same, less what the package's own `.gitignore` files ignore.
    StrictWithPackageIgnores,
    /// Whatever `git add -A` would take.
    Git,
}

impl Rules {
    pub const BOUND: Self = Self {
        edits_workspace: true,
        tree: TreeRules::Strict,
        returns_every_file: true,
        accepts_empty_answer: true,
        resends: false,
        continues: false,
        forgives: false,
    };

    pub const UNBOUND: Self = Self {
        edits_workspace: false,
        tree: TreeRules::Git,
        returns_every_file: false,
        accepts_empty_answer: false,
        resends: true,
        continues: true,
        forgives: true,
    };

    /// The rules that a `pier-bridge-trajectory/1` recording was made under, so that its replay ends as it did.
    pub fn as_first_released(self) -> Self {
        let tree = match self.tree {
            TreeRules::Git => TreeRules::StrictWithPackageIgnores,
            strict => strict,
        };
        Self {
            edits_workspace: false,
            tree,
            returns_every_file: self.returns_every_file,
            accepts_empty_answer: false,
            resends: false,
            continues: false,
            forgives: false,
        }
    }
}
