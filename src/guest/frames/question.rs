//! Ties each question to the type of its answer.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub trait Question {
    type Answer: Serialize + DeserializeOwned;
}

/// Declares an enum of questions that travels as `Ask::$topic`, and the answer to each.
macro_rules! questions {
    ($group:ident in Ask::$topic:ident { $($question:ident -> $answer:ty,)* }) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $group {
            $($question($question),)*
        }

        $(
            impl $crate::frames::Question for $question {
                type Answer = $answer;
            }

            impl From<$question> for $crate::frames::Ask {
                fn from(question: $question) -> Self {
                    Self::$topic($group::$question(question))
                }
            }
        )*
    };
}
