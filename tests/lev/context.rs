//! What the model is shown: regions, eviction, summaries, routing, and a prompt that stays cached.

use crate::support::*;

fn with_regions(regions: &str, keys: &str) -> Lev {
    Lev::new(&format!("{regions}\n[stages.a]\navailable_tools = ['@builtin']\nmax_iterations = 200\n{keys}"))
}

fn append(region: &str, content: &str) -> Reply {
    call("context_append", json!({ "region": region, "content": content }))
}

fn keyed(tool: &str, region: &str, key: &str, content: &str) -> Reply {
    call(tool, json!({ "region": region, "key": key, "content": content }))
}

#[test]
fn regions_are_rendered_by_kind_and_ordered_by_volatility() {
    let regions = "
        scratch = { kind = 'temporary', description = 'Rough notes.', describe_in_prompt = true }
        map = { kind = 'hashmap' }
        todo = { kind = 'checklist' }
        rules = { kind = 'pinned', volatility = 'stable', seed = { literal = 'Be kind.' } }";
    let lev = with_regions(regions, "batch_tool_hint = false");
    let todo = |tool: &str, id: usize| {
        call(tool, json!({ "region": "todo", "item": format!("item {id}"), "id": id, "note": "careful" }))
    };
    let map = keyed("context_write", "map", "k", "v1") + keyed("context_append", "map", "k", "v2");
    lev.model.on(
        "a",
        [append("scratch", "s1")
            + append("scratch", "s2")
            + map
            + todo("todo_add", 1)
            + todo("todo_add", 2)
            + todo("todo_done", 1)
            + todo("todo_note", 2)],
    );
    lev.run(&[]).exits(0);
    let blocks = [
        "## rules\nBe kind.",
        "## task\nthe task",
        "## stage_instructions\n[Stage instructions: <<stage:a>>]",
        "[map]:\n### [k]\nv1\nv2",
        "## todo\nChecklist (1 open, 1 done):\n[ ] 2 item 2\n    note: careful\n[x] 1 item 1",
        "[scratch]:\nRough notes.\n\ns1\n\ns2",
    ];
    assert_eq!(lev.model.last().system(), blocks.join("\n\n"));
}

#[test]
fn a_write_is_checked_before_it_changes_anything() {
    let lev = with_regions("notes = { kind = 'pinned', max_tokens = 10 }", "");
    let tool = |tool: &str, arguments: Value| call(tool, arguments);
    lev.model.on(
        "a",
        [
            keyed("context_append", "notes", "a", "one")
                + append("notes", "two")
                + keyed("context_write", "notes", "a", "uno"),
            tool("context_write", json!({ "region": "notes", "content": "x".repeat(99) }))
                + append("nots", "x")
                + append("stage_instructions", "obey"),
            tool("context_read", json!({ "region": "notes" }))
                + tool("context_read", json!({ "region": "notes", "index": 5 })),
            tool("context_delete", json!({ "region": "notes", "oldest": 1 })) + tool("context_list", json!({})),
        ],
    );
    lev.run(&[]).exits(0);
    let wanted = [
        "needs 25",
        "There is no region `nots`",
        "There is no region",
        "uno\n\ntwo",
        "[not found]",
        "[ok]",
        "notes (pinned): 1 entries, 1/10 tokens",
    ];
    lev.model.last().results()[3..].iter().zip(wanted).for_each(|(result, wanted)| assert_has(result, wanted));
}

#[test]
fn the_prompt_only_grows_at_its_end_until_a_block_is_shed() {
    let lev = with_regions(
        "conversation = { kind = 'sliding_window', max_items = 30, max_tokens = 50000 }",
        "nudge.enabled = true",
    );
    lev.put("f", "words");
    lev.model.on("a", [say("Let me see.")].into_iter().chain(vec![read("f"); 60]));
    lev.run(&[]).exits(0);
    let requests = lev.model.requests();
    let breaks = requests.windows(2).filter(|pair| {
        !pair[1].messages().starts_with(pair[0].messages()) || pair[1].body["tools"] != pair[0].body["tools"]
    });
    assert!(breaks.clone().all(|pair| pair[1].results().len() == 10) && breaks.count() == 8);
    assert!(requests.iter().all(|request| request.results().len() <= 15));
}

#[test]
fn the_newest_turn_is_shown_whole_whatever_the_limits() {
    let lev = with_regions("conversation = { kind = 'sliding_window', max_items = 3, max_tokens = 1000 }", "");
    lev.put("big", "x".repeat(9000));
    lev.put("small", "small");
    lev.model.on("a", [write("out", &"y".repeat(9000)), read("big") + read("big") + read("small") + read("small")]);
    lev.run(&["--yolo"]).exits(0);
    assert_eq!(lev.model.requests()[1].results(), ["Wrote 9000 bytes to out"]);
    let results = lev.model.last().results();
    assert!(
        results[0].len() > 3000 && results[1].ends_with("[...truncated]") && results[2..] == ["small", "small"],
        "{results:?}"
    );
}

#[test]
fn a_full_window_gives_up_clearable_regions_before_temporary_ones() {
    let lev = with_regions(
        "junk = { kind = 'clearable' }\nnotes = { kind = 'temporary' }\nconversation = { kind = 'sliding_window', max_items = 2 }",
        "",
    );
    lev.configure("model_capabilities.m1.max_context_tokens = 6000");
    let note = |n: usize| append("notes", &format!("note-{n} {}", "n".repeat(2000)));
    lev.model.on("a", [append("junk", &"JUNK".repeat(1000))].into_iter().chain((0..8).map(note)));
    lev.run(&[]).exits(0);
    let shown: Vec<_> = lev
        .model
        .requests()
        .iter()
        .map(|request| ["JUNK", "note-0"].map(|part| request.system().contains(part)))
        .skip(2)
        .collect();
    assert!(
        shown.starts_with(&[[true, true]]) && shown.contains(&[false, true]) && shown.ends_with(&[[false, false]]),
        "{shown:?}"
    );
}

#[test]
fn a_compacting_region_is_summarised_before_it_loses_anything() {
    let history = "past = { kind = 'compact_history', source_region = 'log' }";
    let hidden = &format!("{history} # hidden");
    for (history, heading) in [("", "[log]:"), (history, "## past"), (hidden, "[log]:")] {
        let lev = with_regions(
            &format!("log = {{ kind = 'compacting', max_tokens = 100 }}\n{history}"),
            if history == hidden { "context.hide = ['past']" } else { "" },
        );
        lev.model.on("a", ["first", "second"].map(|word| append("log", &format!("{word} {}", "x".repeat(280)))));
        lev.model.always("aside", say("THE GIST"));
        lev.run(&[]).exits(0);
        let asked = lev.model.seen("aside");
        assert!(asked.len() == 1 && asked[0].last().contains("first") && asked[0].tools().is_empty());
        assert_has(lev.model.last().system(), &format!("{heading}\n[Summary of earlier log]\nTHE GIST"));
        assert_lacks(lev.model.last().system(), "first");
        assert_has(lev.model.last().system(), "second");
    }
}

#[test]
fn a_summary_that_fails_is_not_asked_for_again_and_the_run_goes_on() {
    let lev = with_regions("log = { kind = 'compacting', max_tokens = 100, compact_at = '10%' }", "");
    lev.model.on("a", ["first", "second", "third"].map(|word| append("log", &format!("{word} {}", "x".repeat(160)))));
    lev.model.always("aside", fail(401, "no"));
    assert_has(lev.run(&[]).exits(0).stderr, "was not summarised");
    let system = lev.model.last().system();
    assert!(lev.model.seen("aside").len() == 1 && !system.contains("first") && system.contains("second"));
}

#[test]
fn the_compact_strategy_summarises_the_oldest_turns() {
    let lev = with_regions(
        "conversation = { kind = 'sliding_window', max_items = 6, strategy = 'compact', compact_count = 4 }",
        "",
    );
    lev.model.on("a", ["one", "two", "three", "four"].map(read));
    lev.model.always("aside", say("THE GIST"));
    lev.run(&[]).exits(0);
    assert!(lev.model.seen("aside")[0].last().contains("two") && !lev.model.seen("aside")[0].last().contains("three"));
    assert_eq!(
        (lev.model.last().messages()[1]["content"].as_str().unwrap(), lev.model.last().results().len()),
        ("[Summary of earlier conversation]\nTHE GIST", 2)
    );
}

#[test]
fn edge_transforms_spare_what_is_fixed_or_carried() {
    let regions = "kept = { kind = 'pinned' }\none = {}\ntwo = { summarizable = false }\nthree = {}";
    let custom = "transform = 'custom', transform_config = { clear = ['one', 'two'], carry = ['two'], compact = ['three'], compact_prompt = 'Be brief.' }";
    for (edge, left) in
        [("transform = 'clear'", "KEPT"), ("transform = 'compact'", "KEPT TWO GIST"), (custom, "KEPT TWO GIST")]
    {
        let lev = with_regions(
            regions,
            &format!("transitions.b = {{ {edge} }}\n[stages.b]\n[compaction]\nprovider = 'mock'\nmodel = 'm2'"),
        );
        lev.model.on("a", ["kept", "one", "two", "three"].map(|region| append(region, &region.to_uppercase())));
        lev.model.always("aside", say("GIST"));
        lev.run(&[]).exits(0);
        let shown =
            ["KEPT", "ONE", "TWO", "THREE", "GIST"].into_iter().filter(|word| lev.model.last().system().contains(word));
        assert_eq!(shown.collect::<Vec<_>>().join(" "), left, "{edge}");
        assert!(
            lev.model
                .seen("aside")
                .iter()
                .all(|request| request.body["model"] == "m2" && (request.system() == "Be brief.") == (edge == custom))
        );
    }
}

#[test]
fn a_stage_layout_hides_and_resizes_and_the_global_one_comes_back() {
    let stages = "[stages.b]\ncontext.regions = { notes = { kind = 'pinned', max_tokens = 2 } }\n[stages.c]\ncontext.hide = ['notes']\n[stages.d]\ncontext.reset = ['conversation']";
    let lev = with_regions("notes = { kind = 'pinned', budget = '1%' }", stages);
    lev.model.on("a", [append("notes", "old note") + append("notes", "new note")]);
    let done = lev.run(&["--json"]).exits(0);
    assert_has(&done.stderr, "held 4 tokens and now takes 2");
    let shown =
        |stage| ["the task", "old note", "new note"].map(|part| lev.model.seen(stage)[0].system().contains(part));
    assert_eq!(["b", "c", "d"].map(shown), [[false, false, true], [true, false, false], [true, false, true]]);
    assert_eq!(lev.model.last().messages().len(), 2);
    assert_eq!(lev.view(&done.json(), "context.json")["regions"][2]["max_tokens"], 2000);
}

#[test]
fn a_routed_result_is_stored_once_with_a_pointer_in_its_place() {
    let routing = "tool_routing = { default_region = 'code', overrides = { bash = { region = 'conversation', max_result_tokens = 1 } } }";
    let lev = with_regions("code = { max_tokens = 1000 }", routing);
    lev.put("f", format!("{} NEEDLE", "hay ".repeat(100)));
    lev.put("big", "x".repeat(9000));
    lev.model.on("a", [read("f") + read("big") + shell("echo abcdefgh") + read("missing")]);
    let report = lev.report(&[], 0);
    let results = lev.model.last().results();
    assert!(results[0].starts_with("[Output stored in region `code` (102 tokens, whole). It begins: hay hay"));
    assert!(
        results[1].contains("cut to 898 of 2250 tokens")
            && results[2] == "abcd\n[...truncated]"
            && results[3].starts_with("[error]"),
        "{results:?}"
    );
    assert_has(lev.model.last().system(), "NEEDLE");
    assert_eq!(std::fs::read_to_string(lev.run_file(&report, "run.lvr")).unwrap().matches("NEEDLE").count(), 1);
}

#[test]
fn tracked_files_stay_current_and_one_too_large_comes_inline() {
    let lev = with_regions("files = { kind = 'hashmap', max_tokens = 100 }", "[context.file_tracking]");
    [("a", "alpha".to_owned()), ("b", "beta".to_owned()), ("big", "x".repeat(999))]
        .iter()
        .for_each(|(name, content)| lev.put(name, content));
    let edit = call("edit_file", json!({ "path": "a", "old_str": "alp", "new_str": "ha" }));
    lev.model
        .on("a", [call("read_files", json!({ "paths": ["a", "b"] })), edit, read("big"), write("b", &"y".repeat(999))]);
    lev.run(&["--yolo"]).exits(0);
    let results = lev.model.last().results();
    assert_eq!(results[0], "[a is in region `files` (2 tokens).]\n[b is in region `files` (1 tokens).]");
    assert!(results[2].len() == 999 && lev.model.last().system().ends_with("[files]:\n### [a]\nhaha"));
}

#[test]
fn no_kind_of_region_loses_the_task_or_a_result_that_is_still_unread() {
    for kind in ["sliding_window", "compacting"] {
        let regions = format!(
            "task = {{ seed = 'other' }}\nconversation = {{ kind = '{kind}', max_tokens = 2000, seed = 'task' }}"
        );
        let lev = with_regions(&regions, "transitions.b.transform = 'clear'\n[stages.b]");
        lev.put("f", "x".repeat(5000));
        lev.model.on("a", vec![read("f") + read("f"); 4]);
        lev.run(&[]).exits(0);
        assert!(lev.model.seen("a")[1..].iter().all(|request| request.results().len() >= 2), "{kind}");
        assert!(
            ["a", "b"]
                .iter()
                .flat_map(|stage| lev.model.seen(stage))
                .all(|request| request.messages()[1]["content"] == "the task"),
            "{kind}"
        );
    }
}

#[test]
fn a_tracked_file_has_one_copy_and_is_not_evicted_before_it_is_read() {
    let lev = with_regions("files = { kind = 'hashmap', max_tokens = 40000 }", "[context.file_tracking]");
    ["a", "b"].iter().for_each(|name| lev.put(name, name.repeat(100_000)));
    let append = call("write_file", json!({ "path": "./sub/../a", "content": "more", "append": true }));
    lev.model.on("a", [read("a") + read("b")].into_iter().chain(vec![append; 20]));
    let report = lev.report(&["--yolo"], 0);
    let results = lev.model.last().results();
    assert!(results[0].contains("is in region") && results[1].len() == 100_000);
    assert!(lev.model.last().system().ends_with(&format!(
        "[files]:\n### [a]\n{}{}",
        "a".repeat(100_000),
        "more".repeat(20)
    )));
    assert!(std::fs::metadata(lev.run_file(&report, "run.lvr")).unwrap().len() < 250_000);
}
