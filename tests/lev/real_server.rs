//! Against a real llama.cpp server, in both dialects. docs/testing.md says how to start one.

use crate::support::*;

/// The task is sent as a message: a tiny model does not look for it in the system prompt.
const READER: &str = "
[agent]
batch_tool_hint = false
[context.regions]
task = { kind = 'sliding_window', max_tokens = 200000 }
conversation = { kind = 'sliding_window', max_tokens = 200000 }
[stages.read]
available_tools = ['read_file']
max_iterations = 3
model.parameters = { temperature = 0 }";

const READ: &str = "Read the file with path \"notes.txt\"";

/// Runs `check` for each dialect, with a window far larger than the server's.
fn in_both_dialects(check: impl Fn(&Lev, &dyn Fn(&str) -> Done)) {
    let url = std::env::var("LEV_TEST_BASE_URL").expect("LEV_TEST_BASE_URL is the server's address, up to /v1");
    for provider in ["mock", "anthropic"] {
        let lev = Lev::new("");
        lev.set_manifest(READER);
        lev.configure(&format!(
            "model_providers.mock.base_url = '{url}'\nproviders = {{ anthropic_api_key = 'unused', anthropic_base_url = '{url}' }}\n\
             model_capabilities.m1.max_context_tokens = 900000\nmodel_capabilities.m1.max_output_tokens = 60"
        ));
        check(&lev, &|task| lev.run(&["--model", &format!("{provider}/m1"), "--events", "--task", task]));
    }
}

fn first_result(done: &Done) -> String {
    let finished =
        done.events().into_iter().find(|event| event["type"] == "tool_call_finished" && event["tool"] == "read_file");
    finished.unwrap_or_else(|| panic!("no file was read: {done:?}"))["summary"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs a server at LEV_TEST_BASE_URL"]
fn a_file_is_read_through_a_real_tool_call() {
    in_both_dialects(|lev, run| {
        lev.put("notes.txt", "The secret word is pineapple.");
        let done = run(READ).exits(0);
        assert_has(first_result(&done), "pineapple");
        let usage = &done.events().pop().unwrap()["usage"];
        assert!(usage["estimated_calls"] == 0 && usage["cached_tokens"].as_u64() > Some(0), "{usage}");
    });
}

#[test]
#[ignore = "needs a server at LEV_TEST_BASE_URL"]
fn a_prompt_past_the_servers_window_is_recovered_from_or_named() {
    in_both_dialects(|lev, run| {
        let long = "lorem ipsum 12345 dolor ".repeat(3000);
        lev.put("notes.txt", &long);
        let done = run(READ).exits(0);
        assert_has(first_result(&done), "lorem");
        assert_has(done.stderr, "the prompt was too long");
        assert_has(run(&long).exits(1).stderr, "context window exceeded");
    });
}
