//! The one side call that names a run.

use super::{Plan, State};
use crate::model::Request;
use crate::text;

const INSTRUCTIONS: &str =
    "Write a title of at most 8 words for the task that you are given. Do not do the task. Reply with the title alone.";
pub const TOO_LATE: &str = "the run stopped before its title came";
const MAX_BYTES: usize = 80;

/// The calls to try in turn, each with its model's index.
pub fn requests(state: &State, plan: &Plan) -> Vec<(usize, Request)> {
    let request = |&index: &usize| {
        let request =
            Request::aside(plan.models[index].clone(), INSTRUCTIONS, text::head(&state.start.task, 2000), 512, 0.2);
        (index, Request { timeout_secs: Some(60), ..request })
    };
    state.start.titlers.iter().map(request).collect()
}

/// The title in a model's reply.
pub fn extract(reply: &str) -> Result<String, String> {
    let lines = without_reasoning(reply)
        .lines()
        .map(|line| line.trim_matches(|c: char| c.is_whitespace() || "#*\"'`“”".contains(c)));
    let is_title = |line: &&str| {
        let words: Vec<String> = line.split_whitespace().map(str::to_lowercase).collect();
        let distinct = words.iter().collect::<std::collections::BTreeSet<_>>().len();
        let echoes = line.to_lowercase().contains("8 words") || line.ends_with(':');
        (1..=MAX_BYTES).contains(&line.len()) && 2 * distinct > words.len() && !echoes
    };
    let title = lines.into_iter().find(is_title).map(|line| text::one_line(line, MAX_BYTES));
    title.ok_or_else(|| "the model's reply held no usable title".to_owned())
}

/// What follows the reasoning that some models put into their text.
pub(super) fn without_reasoning(reply: &str) -> &str {
    let after = |reply: &str, tag: &str| reply.rfind(tag).map(|at| at + tag.len());
    match ["</think>", "</thinking>", "</reasoning>"].iter().filter_map(|tag| after(reply, tag)).max() {
        Some(end) => &reply[end..],
        None if reply.trim_start().starts_with("<think") => "",
        None => reply,
    }
}

#[cfg(test)]
mod tests {
    use super::extract;

    #[test]
    fn the_title_is_the_first_line_that_is_one() {
        assert_eq!(extract("<think>\nhm\n</think>\n## \"Fix the login bug\"\n").unwrap(), "Fix the login bug");
        assert_eq!(extract("Here is a title:\nlog log log log\nLog audit").unwrap(), "Log audit");
        assert!(extract(&"long ".repeat(30)).is_err() && extract("<think>never closed").is_err());
    }
}
