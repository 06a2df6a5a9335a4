//! The files and commands that show a run.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

fn finished() -> (Lev, Value) {
    let lev = Lev::new(
        "[stages.a]\navailable_tools = ['write_file']\ntransitions = { b = {}, c = {} }\n[stages.b]\nmode = 'output'\ntransitions = {}\n[stages.c]",
    );
    lev.model.on("a", [say("Writing.") + write("f", "x")]);
    lev.model.on("route_a", [say("b")]);
    lev.model.on("b", [submit("the answer")]);
    let report = lev.report(&["--yolo"], 0);
    (lev, report)
}

#[track_caller]
fn assert_fields(object: &Value, wanted: Value) {
    wanted.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&object[name], value, "{name} in {object}"));
}

#[test]
fn the_views_have_the_shapes_that_scripts_read() {
    let (lev, report) = finished();
    let meta = lev.view(&report, "meta.json");
    assert_fields(
        &meta,
        json!({
            "status": "complete", "agent_name": "probe", "task": "the task", "workdir": lev.work, "model": "mock/m1", "yolo": true,
            "current_stage": "b", "stage_index": 1, "num_stages": 3, "iteration": 3, "tool_calls": 2, "prompt_tokens": 400,
            "cost_usd": 0.44, "cost_is_exact": false, "error": null, "children": [], "parent_run_id": null, "pid": 0,
        }),
    );
    assert_fields(&meta["flags"], json!({ "modified_files": ["f"], "produced_output": true, "empty_output": false }));
    assert_fields(&meta["final_output"], json!({ "stage": "b", "bytes": 10 }));

    let stages = lev.view(&report, "stages.json");
    assert_fields(
        &stages[0],
        json!({ "name": "a", "status": "complete", "visit_count": 1, "prompt_tokens": 300, "models": [{ "provider": "mock", "model": "m1" }] }),
    );
    assert_fields(&stages[2], json!({ "status": "skipped", "entered": false }));
    let turn = &lev.view(&report, "context.json")["regions"][1]["entries"][0];
    assert_eq!(
        (&turn["kind"]["type"], &turn["kind"]["tool_calls"][0]["arguments"]["path"]),
        (&json!("AssistantTurn"), &json!("f"))
    );

    let file = |name| fs::read_to_string(lev.run_file(&report, name)).unwrap();
    assert_eq!([file("final_output"), file("stages/0/output.log")], ["the answer", "Writing.\nfinished\n"]);
    assert!(file("stages/0/logs.log").contains("call write_file") && file("blueprint.leviath").starts_with("[agent]"));
    assert!(
        walkdir::WalkDir::new(lev.data().join("runs")).into_iter().all(|entry| fs::metadata(entry.unwrap().path())
            .unwrap()
            .permissions()
            .mode()
            & 0o077
            == 0)
    );
}

#[test]
fn every_command_works_from_the_journal_alone() {
    let (lev, report) = finished();
    let (stages, context) = (lev.view(&report, "stages.json"), lev.view(&report, "context.json"));
    ["meta.json", "stages.json", "context.json", "final_output"]
        .iter()
        .for_each(|view| fs::write(lev.run_file(&report, view), "stale").unwrap());
    assert_eq!(lev.on("result", &report, &["--raw"]).stdout, "the answer\n");
    assert_eq!(lev.on("stages", &report, &["--json"]).json(), stages);
    let history = lev.on("context", &report, &["--json"]).json();
    assert_eq!(
        (&history[0]["meta"]["iteration"], &history.as_array().unwrap().last().unwrap()["context"]),
        (&json!(0), &context)
    );
    let calls = lev.on("timeline", &report, &["--json"]).json()[0]["calls"].clone();
    assert_eq!(
        calls.as_array().unwrap().iter().map(|call| &call["kind"]).collect::<Vec<_>>(),
        ["stage", "stage", "routing", "stage"]
    );
    assert_has(lev.exec(&["ps", "--all"]).stdout, "complete  b 2/3     3      2");

    let table = "\
STAGE  STATUS    PROMPT  OUTPUT  CACHE RD  CACHE WR      COST
a      complete     300      30         0         0  ~$0.3300
b      complete     100      10         0         0  ~$0.1100
c      skipped        0       0         0         0   $0.0000
TOTAL               400      40         0         0  ~$0.4400
";
    assert_eq!(lev.on("stages", &report, &[]).stdout, table);
}

#[test]
fn a_run_id_is_a_name_and_never_a_path() {
    let (lev, report) = finished();
    let id = report["run_id"].as_str().unwrap();
    assert_has(lev.exec(&["result", &id[..12]]).exits(1).stderr, &format!("did you mean `{id}`?"));
    assert_has(lev.exec(&["result", &format!("../runs/{id}")]).exits(1).stderr, "there is no run");
}
