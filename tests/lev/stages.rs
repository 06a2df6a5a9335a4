//! How a run moves through its graph.

use crate::support::*;

fn list() -> Reply {
    call("list_dir", json!({}))
}

/// Stage `a` with `keys`, and three stages that end the run.
fn fork(keys: &str) -> Lev {
    Lev::new(&format!(
        "notes = {{ kind = 'pinned' }}\ntodo = {{ kind = 'checklist' }}\n[stages.a]\navailable_tools = ['@builtin']\n{keys}
        [stages.left]\ntransitions = {{}}\n[stages.right]\ntransitions = {{}}\n[stages.out]\ntransitions = {{}}"
    ))
}

#[test]
fn routing_repeats_the_stages_prompt_and_lists_edges_in_file_order() {
    let lev = fork("transitions = { right = { hint = 'go east' }, left = {} }");
    lev.model.on("route_a", [say("**Left.**")]);
    lev.run(&[]).exits(0);
    let (stage, routing) = (&lev.model.seen("a")[0], &lev.model.seen("route_a")[0]);
    assert!(routing.messages().starts_with(stage.messages()) && routing.body["tools"] == stage.body["tools"]);
    assert_eq!(
        [&routing.body["temperature"], &routing.body["max_tokens"], &routing.body["tool_choice"]],
        [&json!(0.0), &json!(256), &json!("none")]
    );
    assert_has(routing.last(), "\n- right: go east\n- left\n");
    assert_eq!(lev.model.path(), ["a", "left"]);
}

#[test]
fn an_unclear_route_is_asked_for_once_more_and_then_logged() {
    for (keys, path) in [("", &["a", "right"][..]), ("allow_complete = true", &["a"])] {
        let lev = fork(&format!("transitions = {{ right = {{}}, left = {{}} }}\n{keys}"));
        assert_has(lev.run(&[]).exits(0).stderr, "named no next stage when asked twice");
        assert_eq!(
            (lev.model.path().as_slice(), lev.model.seen("route_a").len()),
            (&path.iter().map(|stage| stage.to_string()).collect::<Vec<_>>()[..], 2)
        );
    }
}

#[test]
fn each_ending_takes_its_own_edge_and_leaves_a_note() {
    let edit = || write("same", "x");
    let cases = [
        ("condition = 'error', transform = 'clear'", "", fail(400, "bad widget"), 1, "bad widget"),
        ("condition = 'dead_end'", "", fail(400, "bad widget"), 1, "bad widget"),
        ("condition = 'max_iterations'", "max_iterations = 3", list(), 3, "all its 3 iterations"),
        ("condition = 'stuck', stuck_after_iterations = 2", "", list(), 2, "2 replies"),
        ("condition = 'stuck', stuck_after_tool_calls = 5", "", list() + list(), 3, "6 tool calls"),
        ("condition = 'stuck', stuck_after_same_file_edits = 2", "", edit(), 2, "2 edits of same"),
    ];
    for (edge, keys, reply, calls, note) in cases {
        let lev = fork(&format!("transitions = {{ left = {{}}, out = {{ {edge} }} }}\n{keys}"));
        lev.model.always("a", reply);
        lev.run(&["--yolo"]).exits(0);
        assert_eq!((lev.model.path().join(" ").as_str(), lev.model.seen("a").len()), ("a out", calls), "{edge}");
        assert_has(lev.model.last().text(), note);
    }
}

#[test]
fn spent_revisits_are_a_dead_end() {
    let cycle = "[stages.b]\nmax_revisits = 1\ntransitions.a = {}\n";
    let lev = fork(&format!("transitions = {{ b = {{}}, out = {{ condition = 'dead_end' }} }}\n{cycle}"));
    lev.run(&[]).exits(0);
    assert_eq!(lev.model.path(), ["a", "b", "a", "b", "a", "out"]);
    let lev = fork(&format!("transitions = {{ b = {{}}, out = {{ condition = 'max_iterations' }} }}\n{cycle}"));
    assert_has(lev.run(&[]).exits(1).stderr, "dead end");
}

#[test]
fn error_edges_that_form_a_circle_do_not_spin() {
    let lev = fork(
        "transitions = { left = {}, b = { condition = 'error' } }\n[stages.b]\ntransitions.a = { condition = 'error' }",
    );
    ["a", "b"].iter().for_each(|stage| lev.model.always(stage, fail(400, "always")));
    lev.run(&[]).exits(1);
    assert_eq!(lev.model.count(), 9);
}

#[test]
fn each_gate_holds_until_it_is_met_and_says_when_it_gives_way() {
    let note = || call("context_append", json!({ "region": "notes", "content": "n" }));
    let cases = [
        ("require_modifications = true", write("x", "y")),
        ("require_modifications = true, tools = ['bash']", shell("true")),
        ("require_modifications = true, region = 'notes'", note()),
        ("require_region_updated = 'notes'", note()),
        ("require_regions = ['notes']", note()),
        ("require_region_entries = { region = 'notes', at_least = 2 }", note() + note()),
        ("require_no_open_items = 'todo'", call("todo_done", json!({ "region": "todo", "id": 1 }))),
    ];
    for (gate, remedy) in cases {
        let lev = fork(&format!("transitions.left.gate = {{ {gate}, max_attempts = 2, message = 'not yet' }}"));
        let opening = || [call("todo_add", json!({ "region": "todo", "item": "x" })), say("done")];
        lev.model.on("a", opening().into_iter().chain([remedy]));
        assert_eq!(lev.report(&["--yolo", "--strict"], 0)["turns"], 5, "{gate}");
        assert_eq!(lev.model.seen("a")[2].last(), "[System] not yet");
        lev.model.on("a", opening());
        let report = lev.report(&["--yolo", "--strict"], 3);
        assert_eq!([&report["turns"], &report["flags"]["gates_forced"]], [5, 1], "{gate}");
    }
}

#[test]
fn only_a_stage_with_tools_that_used_none_is_nudged() {
    let nudge = "nudge = { enabled = true, max = 2, text = 'Work, {stage}!' }";
    let lev = Lev::new(&format!(
        "[stages.a]\navailable_tools = ['list_dir']\n{nudge}\n[stages.b]\n{nudge}\n[stages.c]\navailable_tools = ['list_dir']\n{nudge}"
    ));
    lev.model.on("c", [list()]);
    lev.run(&[]).exits(0);
    assert_eq!(["a", "b", "c"].map(|stage| lev.model.seen(stage).len()), [3, 1, 2]);
    assert_eq!(lev.model.seen("a")[1].last(), "[System] Work, a!");
}

#[test]
fn a_required_region_is_asked_for_and_then_flagged() {
    let lev = Lev::new(
        "plan = { kind = 'pinned', required = true, required_message = 'Fill {region}.' }\n[stages.a]\navailable_tools = ['context_write']",
    );
    assert_eq!(lev.report(&[], 0)["flags"]["required_regions_abandoned"], json!(["plan"]));
    assert_eq!((lev.model.count(), lev.model.last().last().as_str()), (4, "[System] Fill plan."));
}

#[test]
fn repetition_is_pointed_out_after_the_results() {
    let lev = fork("transitions = {}\n[repetition_detection]\nmax_readonly_streak = 4");
    lev.model.on("a", [shell("true"), shell("true"), shell("true") + list(), read("1"), read("2"), read("3")]);
    lev.run(&["--yolo"]).exits(0);
    let reminded: Vec<String> =
        lev.model.requests().iter().map(Request::last).filter(|last| last.starts_with("[System]")).collect();
    assert!(
        reminded.len() == 2
            && reminded[0].contains("shell call 3 times")
            && reminded[1].contains("only read for 4 calls"),
        "{reminded:?}"
    );
}

#[test]
fn a_cut_off_call_is_not_run_and_lifts_the_output_cap() {
    let lev = fork("transitions = {}\nmodel.parameters.max_output_tokens = 50");
    lev.model.always("a", call_with("write_file", json!(r#"{"path": "x", "content": "abc"#)).cut_off());
    assert_has(lev.run(&["--yolo"]).exits(1).stderr, "cut off a tool call 4 times");
    assert_eq!(
        lev.model.requests().iter().map(|request| request.body["max_tokens"].clone()).collect::<Vec<_>>(),
        [50, 8192, 8192, 8192]
    );
    assert_has(lev.model.last().last(), "after 29 bytes, so it was not run. Write the file in parts");
    assert_eq!(lev.get("x"), None);

    lev.model.always("a", say("and th").cut_off());
    assert_eq!(lev.report(&["--strict"], 3)["flags"]["replies_truncated"], 1);
}

#[test]
fn a_workdir_that_vanishes_fails_the_stage() {
    let lev = fork("transitions = {}");
    lev.model.on("a", [shell("rmdir \"$PWD\"")].into_iter().chain(vec![write("x", "y"); 9]));
    assert_eq!(lev.report(&["--yolo"], 1)["flags"]["workspace_lost"], true);
    assert!(!lev.work.exists());
}

#[test]
fn a_run_begins_at_its_entry_stage_and_the_default_layout_takes_a_task() {
    let lev = Lev::new("");
    lev.set_manifest("[agent]\nentry_stage = 'b'\n[stages.a]\nsystem_prompt = '<<stage:a>>'\n[stages.b]\nsystem_prompt = '<<stage:b>>'");
    lev.run(&[]).exits(0);
    assert_eq!(lev.model.path(), ["b"]);
    assert_has(lev.model.last().system(), "the task");
}

#[test]
fn neither_a_failed_command_nor_a_summary_opens_a_gate() {
    let lev = fork("transitions.left.gate = { require_modifications = true, tools = ['shell'] }");
    lev.model.on("a", [shell("exit 3")]);
    assert_eq!(lev.report(&["--yolo"], 0)["flags"]["gates_forced"], 1);
    let lev =
        fork("transitions.b.transform = 'compact'\n[stages.b]\ntransitions.left.gate.require_no_open_items = 'todo'");
    lev.model.on("a", [call("todo_add", json!({ "region": "todo", "item": "x" }))]);
    assert_eq!(lev.report(&[], 0)["flags"]["gates_forced"], 1);
}
