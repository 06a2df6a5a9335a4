//! File tools, the shell and the environment, through a run.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::*;

fn toolbox() -> Lev {
    Lev::new(
        "conversation = { kind = 'sliding_window', max_items = 200, max_tokens = 100000 }\n[stages.a]\navailable_tools = ['@builtin']",
    )
}

/// The results of `calls`, made one a turn.
#[track_caller]
fn results<const N: usize>(lev: &Lev, calls: [Reply; N]) -> Vec<String> {
    lev.model.on("a", calls);
    lev.run(&["--yolo"]).exits(0);
    lev.model.last().results()
}

fn edit(path: &str, old: &str, new: &str) -> Reply {
    call("edit_file", json!({ "path": path, "old_str": old, "new_str": new }))
}

#[test]
fn effects_follow_call_order_and_an_edit_needs_one_exact_match() {
    let lev = toolbox();
    let append = call("write_file", json!({ "path": "d/e/f", "content": " two aaa", "append": true }));
    let all = write("d/e/f", "one")
        + append
        + edit("d/e/f", "one", "1")
        + edit("d/e/f", "aa", "b")
        + edit("d/e/f", "zz", "b");
    let results = results(
        &lev,
        [all + call("bash", json!({ "command": "cat d/e/f" })) + call("list_dir", json!({ "path": "d" }))],
    );
    assert_eq!(results[..3], ["Wrote 3 bytes to d/e/f", "Appended 8 bytes to d/e/f", "Edited d/e/f"]);
    assert!(results[3].contains("occurs 2 times") && results[4].contains("does not occur"));
    assert_eq!(results[5..], ["1 two aaa", "e/"]);
}

#[test]
fn an_edit_keeps_the_files_mode_and_links_inside_the_workdir_work() {
    let lev = toolbox();
    lev.put("run.sh", "echo a");
    fs::set_permissions(lev.work.join("run.sh"), fs::Permissions::from_mode(0o750)).unwrap();
    symlink(lev.work.join("run.sh"), lev.work.join("link")).unwrap();
    assert_eq!(
        results(&lev, [edit("link", "a", "b"), read(&format!("{}/sub/../run.sh", lev.work.display()))])[1],
        "echo b"
    );
    assert_eq!(fs::metadata(lev.work.join("run.sh")).unwrap().permissions().mode() & 0o777, 0o750);
    assert!(lev.work.join("link").is_symlink() && fs::read_dir(&lev.work).unwrap().count() == 2);
}

#[test]
fn a_large_file_is_reached_by_range_and_by_pattern() {
    let lev = toolbox();
    lev.put("big", (1..=40_000).map(|n| format!("line {n}\r\n")).collect::<String>());
    let ranged = |arguments| call("read_file", arguments);
    let results = results(
        &lev,
        [
            read("big"),
            ranged(json!({ "path": "big", "offset": 39_998, "limit": 2 })),
            ranged(json!({ "path": "big", "pattern": "9999$", "limit": 1 })),
        ],
    );
    assert_has(&results[0], "\n[truncated] 262144 of 468894 bytes");
    assert_eq!(results[1], "line 39998\r\nline 39999\r\n[truncated] The file goes on at offset 40000.");
    assert_eq!(results[2], "[4 of 40000 lines match; 1 shown]\n9999: line 9999\r\n");
}

#[test]
fn what_cannot_be_read_says_why_and_never_blocks() {
    let lev = toolbox();
    lev.fifo("pipe");
    lev.put("image", [0x89, 0, 1]);
    lev.put("dir/a", "A");
    let several = call("read_files", json!({ "paths": ["dir/a", "gone"] }));
    let results = results(
        &lev,
        [
            read("pipe"),
            write("pipe", "x"),
            read("image"),
            read("dir"),
            read("task"),
            several,
            call("read_file", json!({ "offset": "1" })),
        ],
    );
    let wanted = [
        "not a regular file",
        "[error]",
        "binary",
        "a (1B)",
        "is a region",
        "### [dir/a]\nA\n\n### [gone]\n[error]",
        "/path: is required; /offset: expected",
    ];
    results.iter().zip(wanted).for_each(|(result, wanted)| assert_has(result, wanted));
}

#[test]
fn no_path_or_link_leaves_the_workdir() {
    let lev = toolbox();
    put(&lev.root.join("outside/private"), "private words");
    for (link, target) in
        [("dangling", "../out.txt"), ("file", "../outside/private"), ("dir", "../outside"), ("loop", "loop")]
    {
        symlink(target, lev.work.join(link)).unwrap();
    }
    let absolute = lev.root.join("outside/private").display().to_string();
    for path in [
        "dangling",
        "dangling/x",
        "file",
        "dir/private",
        "dir/new/x",
        "loop",
        "../outside/private",
        "a/../../out.txt",
        &absolute,
    ] {
        let calls =
            read(path) + write(path, "x") + edit(path, "private", "x") + call("list_dir", json!({ "path": path }));
        results(&lev, [calls]).iter().for_each(|result| {
            assert!(result.starts_with("[error]") && result.contains("outside"), "{path}: {result}")
        });
    }
    assert_eq!(fs::read_to_string(&absolute).unwrap(), "private words");
    assert!(!lev.root.join("out.txt").exists() && fs::read_dir(lev.root.join("outside")).unwrap().count() == 1);
}

#[test]
fn levs_own_files_are_out_of_reach_even_from_the_home_directory() {
    let lev = toolbox();
    lev.model.on(
        "a",
        [
            read(".leviath/config.toml"),
            write(".leviath/config.toml", ""),
            read(".ssh/id_rsa"),
            shell("grep -r base_url"),
        ],
    );
    let done = lev.run(&["--workdir", "../home", "--allow", "write_file"]).exits(4);
    assert_has(done.stderr, "the workdir is all of");
    lev.model.last().results().iter().for_each(|result| assert_has(result, "belongs to lev"));
}

#[test]
fn a_shell_result_has_the_exit_code_and_both_streams() {
    let results = results(
        &toolbox(),
        [shell("echo out; echo err >&2"), shell("echo err >&2; exit 3"), shell("true"), shell("kill -9 $$")],
    );
    assert_eq!(results[..2], ["out\n\nstderr:\nerr\n", "[exit code 3]\nstderr:\nerr\n"]);
    assert!(results[2].contains("printed nothing") && results[3] == "[exit code -1]");
}

#[test]
fn a_command_that_overruns_is_killed_whole_and_its_output_kept() {
    let lev = toolbox();
    lev.configure("limits.shell_timeout_secs = 1");
    let alive = lev.fifo("alive");
    lev.model.on(
        "a",
        [shell("echo so far; timeout 600 sleep 600 3>alive | cat"), shell("sleep 600 & setsid sleep 3 & echo left")],
    );
    let running = lev.start(&["--yolo"]);
    assert_all_writers_end(File::open(alive).unwrap());
    running.finish().exits(0);
    let results = lev.model.last().results();
    assert!(results[0].starts_with("[timed out]") && results[0].ends_with("stdout:\nso far\n"), "{results:?}");
    assert_eq!(results[1], "left\n");
}

#[test]
fn a_command_that_wants_a_person_returns_at_once() {
    let lev = toolbox();
    let commit = "git init -q . && git -c user.name=t -c user.email=t@example.com commit --allow-empty";
    let results = results(
        &lev,
        [shell("cat; echo read"), shell("echo x > /dev/tty"), shell(commit), shell("echo paged | $PAGER")],
    );
    assert!(results[0] == "read\n" && results[1].starts_with("[exit code") && results[3] == "paged\n", "{results:?}");
    assert_has(&results[2], "empty commit message");
}

#[test]
fn a_flood_keeps_its_head_and_tail_and_little_else() {
    let lev = Lev::new("[stages.a]\navailable_tools = ['shell']");
    let result = &results(&lev, [shell("echo first; yes | head -c 50000000; echo last")])[0];
    assert!(result.starts_with("first\n") && result.len() <= 200_000 && lev.stored().len() < 1_000_000);
    assert_has(result, "last\n\n[truncated] stdout was 50000011 bytes");
}

#[test]
fn keys_reach_no_child_and_no_record() {
    let mut lev = toolbox();
    let env_key = "sk-ant-environment-0123456789";
    lev.env.extend(
        [("ANTHROPIC_API_KEY", env_key), ("GH_PAT", "hidden"), ("LD_LIBRARY_PATH", "/kept"), ("MY_TOKEN", "granted")]
            .map(|(name, value)| (name, value.to_owned())),
    );
    lev.configure("security.allow_env_vars = ['MY_TOKEN']");
    let snoop = shell("cat ~/.leviath/config.toml; tr '\\0' '\\n' < /proc/$PPID/environ | grep ANTHROPIC");
    lev.model
        .on("a", [shell("env") + call("environment_info", json!({})) + snoop, fail(400, &format!("bad key {KEY}"))]);
    let done = lev.run(&["--yolo", "--events", "-v"]).exits(1);
    for shown in &lev.model.last().results()[..2] {
        assert!(
            shown.contains("/kept")
                && shown.contains("granted")
                && !shown.contains("hidden")
                && !shown.contains("[redacted]"),
            "{shown}"
        );
    }
    let everything = [done.stdout, done.stderr, lev.stored(), lev.model.last().body.to_string()].concat();
    [KEY, env_key].iter().for_each(|key| assert!(!everything.contains(key)));
}

#[test]
fn environment_tools_give_their_fields() {
    let mut lev = toolbox();
    lev.env.extend([("TZ", "UTC-2".to_owned()), ("LANG", "de_AT.UTF-8".to_owned())]);
    let tools = ["current_time", "system_info", "locale_info", "which_command", "runtime_info"];
    let results = results(&lev, tools.map(|tool| call(tool, json!({ "command": "sh" }))));
    let wanted = [
        ("/utc_offset", json!("+02:00")),
        ("/os", json!("linux")),
        ("/locale", json!("de-AT")),
        ("/found", json!(true)),
        ("/stage/iterations_remaining", json!(45)),
    ];
    for (result, (pointer, value)) in results.iter().zip(wanted) {
        assert_eq!(serde_json::from_str::<Value>(result).unwrap().pointer(pointer), Some(&value), "{result}");
    }
}

#[test]
fn write_limits_hold_and_a_redacted_key_is_not_written_back() {
    let lev = toolbox();
    lev.configure("limits.max_tool_call_write_bytes = 30\nlimits.max_run_write_bytes = 40");
    lev.put("app.py", format!("key = '{KEY}'"));
    let bytes = |count| write("f", &"x".repeat(count));
    let results =
        results(&lev, [read("app.py"), write("app.py", "key = '[redacted]'"), bytes(31), bytes(30), bytes(11)]);
    let wanted = ["key = '[redacted]'", "use edit_file", "`max_tool_call_write_bytes` is 30", "Wrote", "41 bytes"];
    results.iter().zip(wanted).for_each(|(result, wanted)| assert_has(result, wanted));
    assert_has(lev.get("app.py").unwrap(), KEY);
}
