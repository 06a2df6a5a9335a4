//! The final answer: its checks, its repairs and its files.

use crate::support::*;

const SCHEMA: &str = r#"{"type": "object", "required": ["verdict"]}"#;

fn answering(keys: &str) -> Lev {
    Lev::new(&format!("[stages.a]\nmode = 'output'\navailable_tools = ['write_file']\n{keys}"))
}

#[test]
fn an_answer_that_misses_its_schema_is_repaired_a_bounded_number_of_times() {
    let lev = answering("");
    lev.model.on("a", [submit("It looks fine."), submit("{}"), submit(r#"{"verdict": "pass"}"#)]);
    assert_eq!(lev.run(&["--output-schema", SCHEMA]).exits(0).stdout, "{\"verdict\": \"pass\"}\n");
    let (request, calls) = (lev.model.last(), lev.model.count());
    assert!(calls == 3 && request.results()[0].contains("not valid json") && request.results()[1].contains("verdict"));
    assert_has(request.system(), r#""required":["verdict"]"#);

    lev.model.always("a", submit("prose"));
    let done = lev.run(&["--output-schema", SCHEMA]).exits(1);
    assert_eq!((done.stdout.as_str(), lev.model.count() - calls), ("", 6));
    assert_has(done.stderr, "not valid json");
}

#[test]
fn a_bad_schema_is_refused_before_any_request() {
    let lev = answering("");
    ["{", r#"{"type": "objekt"}"#, "@missing.json"]
        .iter()
        .for_each(|schema| drop(lev.run(&["--output-schema", schema]).exits(2)));
    lev.define("[stages.a]\nmode = 'output'\noutput.schema = { required = 'verdict' }");
    assert_has(lev.run(&[]).exits(78).stderr, "not a JSON Schema");
    assert_eq!(lev.model.count(), 0);
}

#[test]
fn without_its_required_output_a_run_is_not_complete() {
    let lev = answering("");
    lev.model.on("a", [submit(" "), submit("A"), submit(&"x".repeat(300_000))]);
    let report = lev.report(&[], 1);
    assert_eq!([&report["status"], &report["output"], &report["reply"]], [&json!("error"), &Value::Null, &Value::Null]);
    lev.on("result", &report, &[]).exits(1);

    lev.define("[stages.a]\nallow_complete = true\ntransitions.b = {}\n[stages.b]\nmode = 'output'");
    lev.model.always("route_a", say("DONE"));
    assert_has(lev.run(&[]).exits(1).stderr, "without the required output");
}

#[test]
fn an_answer_sent_beside_a_failed_call_can_be_taken_back() {
    let lev = answering("");
    lev.model.on("a", [write("../x", "y") + submit("written"), submit("could not write")]);
    assert_eq!(lev.run(&["--yolo"]).exits(0).stdout, "could not write\n");
}

#[test]
fn another_format_drops_the_declared_checks_with_a_warning() {
    let lev = answering("output = { format = 'json', schema = { type = 'array' } }");
    lev.model.on("a", [submit("a,b\n1,2,3"), submit("a,b\n1,2")]);
    let done = lev.run(&["--output-format", "csv", "--json"]).exits(0);
    assert_eq!([&done.json()["output"]["content"], &done.json()["output"]["format"]], ["a,b\n1,2", "csv"]);
    assert_has(done.stderr, "checks for json do not apply");
}

#[test]
fn artifacts_are_checked_and_kept_as_they_were_submitted() {
    let lev = answering("output.artifacts = [{ name = 'table', type = 'text/csv', required = true }]");
    lev.put("notes.md", "n");
    let with = |artifacts: Value| call("submit_output", json!({ "content": "see the table", "artifacts": artifacts }));
    let table = |path: &str| json!({ "path": path, "name": "table" });
    let refused = [
        json!([]),
        json!([table("notes.md")]),
        json!([table("../home/.leviath/config.toml")]),
        json!([table("out.csv")]),
    ];
    lev.model.on(
        "a",
        refused.map(with).into_iter().chain([write("out.csv", "a,b\n") + with(json!([table("out.csv"), "notes.md"]))]),
    );
    let report = lev.report(&["--yolo"], 0);
    let reasons = ["is missing", "must be text/csv, not text/markdown", "outside", "No such file"];
    lev.model.last().results().iter().zip(reasons).for_each(|(result, reason)| assert_has(result, reason));
    let sha256 = "5be08c9684a1d25efcee09318204824278b08bbfb4aef973ffefd0b9d7478313";
    assert_eq!(
        report["output"]["artifacts"][0],
        json!({ "name": "table", "path": "out.csv", "mime_type": "text/csv", "size": 4, "sha256": sha256 })
    );
    lev.put("out.csv", "overwritten");
    assert_eq!(lev.on("result", &report, &["--artifact", "table"]).stdout, "a,b\n");
    assert_eq!(lev.on("result", &report, &["--json"]).json(), report["output"]);
}

#[test]
fn an_earlier_draft_stands_in_only_if_it_has_the_required_shape() {
    let lev = Lev::new(
        "[stages.a]\navailable_tools = ['submit_output']\n[stages.b]\nmode = 'output'\noutput.format = 'json'",
    );
    for (draft, code) in [("draft prose", 1), ("[1]", 0)] {
        lev.model.on("a", [submit(draft)]);
        assert_eq!(lev.report(&[], code)["flags"]["output_forced"], 1);
    }
}

#[test]
fn a_requested_schema_is_owed_and_outranks_the_declared_format() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['submit_output']\noutput.format = 'xml'");
    lev.model.on("a", [say("prose"), submit(r#"{"verdict": 1}"#)]);
    assert_eq!(lev.report(&["--output-schema", SCHEMA], 0)["output"]["format"], "json");
}
