//! `lev respond`: lists the open requests, or answers one.

use serde::Serialize;

use super::args::Args;
use super::table::{APPROVE, CHOICE, DENY, FEEDBACK, JSON, RUN, SESSION, STAGE};
use super::{ask, out, steer};
use crate::config::install::Paths;
use crate::control::Request;
use crate::error::{Error, Result};
use crate::run::{Answer, Interaction, InteractionKind, Scope};
use crate::store::Runs;

#[derive(Serialize)]
struct Open {
    agent_id: String,
    #[serde(flatten)]
    request: Interaction,
}

pub fn respond(args: &Args) -> Result<u8> {
    let paths = Paths::from_environment()?;
    let runs = Runs::new(paths.runs.clone());
    let answer = answer(args)?;
    let Some(typed) = args.operand(0) else {
        answer.map_or(Ok(()), |_| {
            Err(Error::usage("REQUEST_ID is missing").fix("`lev respond` lists the open requests"))
        })?;
        return list(&open_requests(&runs, ""), args.has(&JSON)).map(|()| 0);
    };
    let Open { agent_id: run_id, request } = only_match(open_requests(&runs, typed), typed)?;
    let how = format!("lev respond {} {}", request.id, request.answered_by());
    let answer = answer.ok_or_else(|| Error::failure("no answer was given").fix(&how))?;
    let answer = request.accept(answer).map_err(|why| Error::failure(why).fix(&how))?;
    if !steer::deliver(
        &paths,
        &run_id,
        &Request::Answer { run_id: run_id.clone(), request_id: request.id.clone(), answer },
    )? {
        steer::note_no_host(runs.load(&run_id)?.root_id());
    }
    match args.has(&JSON) {
        true => out::json(&serde_json::json!({ "answered": true, "request_id": request.id })),
        false if typed == request.id => out::line("answered"),
        false => out::line(&format!("answered {}", request.id)),
    }
    .map(|()| 0)
}

fn answer(args: &Args) -> Result<Option<Answer>> {
    let needs = [(&FEEDBACK, &DENY), (&STAGE, &APPROVE), (&SESSION, &APPROVE), (&RUN, &APPROVE)];
    if let Some((flag, needed)) = needs.into_iter().find(|(flag, needed)| args.has(flag) && !args.has(needed)) {
        return Err(Error::usage(format!("--{} needs --{}", flag.long, needed.long)));
    }
    let scopes = [(&STAGE, Scope::Stage), (&SESSION, Scope::Run), (&RUN, Scope::Run)];
    let scope = scopes.into_iter().find(|(flag, _)| args.has(flag)).map_or(Scope::Once, |(_, scope)| scope);
    Ok((args.has(&APPROVE).then_some(Answer::Approve(scope)))
        .or(args.has(&DENY).then(|| Answer::Deny { feedback: args.value(&FEEDBACK).map(str::to_owned) }))
        .or(args.count(&CHOICE)?.map(Answer::Choice))
        .or(args.operand(1).map(|value| Answer::Text(value.to_owned()))))
}

/// Those whose ids begin with `prefix`. Only the journals that could hold one are read.
fn open_requests(runs: &Runs, prefix: &str) -> Vec<Open> {
    let mut ids = runs.unfinished();
    ids.retain(|id| id.starts_with(prefix) || prefix.starts_with(id));
    ids.sort();
    let open = |agent_id: String| {
        let state = runs.load_if_any(&agent_id).inspect_err(|error| out::note(&format!("warning: {error}"))).ok()??;
        Some(Open {
            request: state.open_interaction().filter(|request| request.id.starts_with(prefix))?.clone(),
            agent_id,
        })
    };
    ids.into_iter().filter_map(open).collect()
}

fn only_match(mut open: Vec<Open>, typed: &str) -> Result<Open> {
    match open.iter().position(|open| open.request.id == typed).or((open.len() == 1 && !typed.is_empty()).then_some(0))
    {
        Some(index) => Ok(open.swap_remove(index)),
        None if open.is_empty() => {
            Err(Error::failure(format!("no open request has the id `{typed}`"))
                .fix("`lev respond` lists the open ones"))
        }
        None => {
            let ids: Vec<&str> = open.iter().map(|open| open.request.id.as_str()).collect();
            Err(Error::failure(format!("`{typed}` could be any of: {}", ids.join(", "))).fix("give more of the id"))
        }
    }
}

fn list(open: &[Open], as_json: bool) -> Result<()> {
    if as_json {
        return out::json(&open);
    }
    if open.is_empty() {
        return out::line("no open requests");
    }
    open.iter().try_for_each(|Open { agent_id, request }| {
        let kind = if request.kind == InteractionKind::MultipleChoice {
            "choice".to_owned()
        } else {
            request.kind.name().replace('_', "-")
        };
        out::line(&format!(
            "{}  [{kind}]  agent={agent_id}  stage={}\n{}",
            request.id,
            request.stage_name,
            ask::describe(request)
        ))
    })
}
