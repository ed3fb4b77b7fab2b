//! The three APIs in which a model can be called.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    /// OpenAI's Chat Completions.
    Chat,
    /// Anthropic's.
    Messages,
    /// OpenAI's newer one.
    Responses,
}

impl Api {
    pub const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/chat/completions",
            Self::Messages => "/messages",
            Self::Responses => "/responses",
        }
    }

    /// The member of a request that holds the conversation.
    pub fn history(self) -> &'static str {
        match self {
            Self::Chat | Self::Messages => "messages",
            Self::Responses => "input",
        }
    }

    /// The member of a response that holds the model's reply.
    pub fn reply(self) -> &'static str {
        match self {
            Self::Chat => "choices",
            Self::Messages => "content",
            Self::Responses => "output",
        }
    }
}

/// Long lists of names are kept as one string, with spaces between them.
pub fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}
