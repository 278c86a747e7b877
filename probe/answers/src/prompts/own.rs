//! The prompts that are sent unless the user gives any. Each takes another path through an engine.

use probe_core::summary::mix;
use serde_json::json;

use super::{Group, Input, Prompt};

/// Beyond the pages and tiles of most kernels, and still cheap to record.
const MEDIUM_TOKENS: usize = 600;
/// Tokenizers give between three and five characters a token for the harbour's log.
const FEWEST_CHARACTERS_A_TOKEN: usize = 3;
const MOST_CHARACTERS_A_TOKEN: usize = 5;

const SHORT: &str = "When the tide went out, the children walked along the shore and found";
const CODE: &str = "def merge(left: list[int], right: list[int]) -> list[int]:\n    \"\"\"Merges two sorted lists.\"\"\"\n\tresult, i, j = [], 0, 0\n    while";
const CHINESE: &str = "今天早上下了一场大雨，我们只好留在家里。下午天晴了，大家一起去";
const PREFIX: &str = "The night ferry leaves the island at ten and reaches the mainland at six. It carries eighty cars, twelve lorries \
    and four hundred people. The kitchen on the upper deck serves soup until midnight, and opens again at five for bread and coffee. \
    Dogs must stay on the lower deck, where the crew keeps water and blankets for them. In a storm the captain sails north of the \
    lighthouse, which takes an hour longer but keeps the ship out of the wind. Children under six travel free, and so do bicycles. \
    Whoever misses the night ferry can sleep in the waiting room, or take the small mail boat that leaves at dawn.\n\n";
const AFTER_PREFIX: [&str; 2] = [
    "Question: Where do dogs stay?\nAnswer: Dogs",
    "Question: Why does the trip take longer in a storm?\nAnswer: It takes longer because",
];
const AT_ONCE: [&str; 4] = [
    "To bake bread, first",
    "The three largest planets of the solar system are Jupiter,",
    "Dear Ms. Okafor,\n\nThank you for your letter of 14 March. I am sorry to hear that the parcel arrived late, and",
    "17 + 25 = 42\n63 + 19 = 82\n48 + 37 =",
];

fn text(name: &str, text: impl Into<String>) -> Prompt {
    Prompt::new(name, Input::Text(text.into()))
}

/// `longest` is the most tokens that a prompt may have. Without `by_tokens`, a prompt cannot be cut to a length.
pub fn groups(longest: usize, by_tokens: bool) -> Vec<Group> {
    let messages = json!([{"role": "user", "content": "Why is the sea salty? Answer in two sentences."}]);
    let alone = [
        text("short", SHORT),
        text("code", CODE),
        text("Chinese", CHINESE),
        Prompt::new("chat", Input::Chat(messages)),
    ];
    let mut groups = Vec::from(alone.map(Group::of_one));

    let sharing = ["first of a shared prefix", "second of a shared prefix"].into_iter().zip(AFTER_PREFIX);
    let prompts = sharing.map(|(name, rest)| text(name, format!("{PREFIX}{rest}"))).collect();
    groups.push(Group { prompts, is_at_once: false, is_always_recorded: true });
    let prompts = (1..).zip(AT_ONCE).map(|(number, it)| text(&format!("{number} of 4 at once"), it)).collect();
    groups.push(Group { prompts, is_at_once: true, is_always_recorded: true });

    let characters_a_token = if by_tokens { MOST_CHARACTERS_A_TOKEN } else { FEWEST_CHARACTERS_A_TOKEN };
    let lengths = [("medium", MEDIUM_TOKENS), ("long", longest)];
    for (name, length) in lengths.into_iter().skip(usize::from(longest <= MEDIUM_TOKENS)) {
        let prompt = Prompt { length: Some(length), ..text(name, harbour_log(length * characters_a_token)) };
        groups.push(Group { is_always_recorded: length <= MEDIUM_TOKENS, ..Group::of_one(prompt) });
    }
    groups
}

/// A text of any length that never repeats itself, and keeps referring to what came before.
fn harbour_log(characters: usize) -> String {
    const SHIPS: [&str; 8] =
        ["Heron", "Marigold", "North Star", "Otter", "Good Hope", "Petrel", "Juniper", "Sandpiper"];
    const CARGOES: [&str; 8] = ["salt", "timber", "wool", "oranges", "copper", "paper", "rice", "glass"];
    const PORTS: [&str; 8] = ["Lisbon", "Bergen", "Dakar", "Osaka", "Lima", "Cork", "Mumbai", "Riga"];
    let pick = |words: [&'static str; 8], day: u64, salt: u64| words[(mix(3 * day + salt) % 8) as usize];
    let mut log = String::from("This is the log of the harbour, as its keeper wrote it down.\n");
    for day in 1.. {
        let (ship, cargo, port) = (pick(SHIPS, day, 0), pick(CARGOES, day, 1), pick(PORTS, day, 2));
        let earlier = 1 + mix(!day) % day;
        let entry = format!(
            "On day {day} the {ship} came in from {port} with a load of {cargo}. Her captain asked about the ship of day {earlier}, which was the {}.\n",
            pick(SHIPS, earlier, 0)
        );
        if log.len() + entry.len() > characters {
            break;
        }
        log += &entry;
    }
    log
}
