//! Draws a blueprint's stages down the page, with the edges as lanes in the margin.
//!
//! Each stage has a row, and under it a row for each way out. All ways to one stage share a lane,
//! which ends in an arrow at that stage's row.

use super::out;
use crate::blueprint::graph::Way;
use crate::blueprint::{Blueprint, Condition, Transform};
use crate::text;

struct Row {
    label: String,
    /// The stage whose lane this row joins.
    joins: usize,
    is_stage: bool,
}

/// The rows that a stage's lane spans, and its column counted from the text outwards.
#[derive(Clone, Copy)]
struct Lane {
    top: usize,
    bottom: usize,
    column: usize,
}

pub fn draw(blueprint: &Blueprint, width: usize) -> String {
    let rows = rows(blueprint);
    let lanes = lanes(&rows, blueprint.stages.len());
    let columns = lanes.iter().flatten().map(|lane| lane.column + 1).max().unwrap_or(0);
    let line = |(index, row): (usize, &Row)| {
        let own = lanes[row.joins];
        let mut passing = vec![false; columns];
        lanes
            .iter()
            .flatten()
            .filter(|lane| (lane.top..=lane.bottom).contains(&index))
            .for_each(|lane| passing[lane.column] = true);
        let cell = |column: usize| match own.filter(|own| column <= own.column) {
            Some(own) if column == own.column && index == own.top => "╭─",
            Some(own) if column == own.column && index == own.bottom => "╰─",
            Some(own) if column == own.column => "├─",
            Some(_) if passing[column] => "│─",
            Some(_) => "──",
            None if passing[column] => "│ ",
            None => "  ",
        };
        let is_last_way = rows.get(index + 1).is_none_or(|next| next.is_stage);
        let node = match (row.is_stage, own.is_some(), is_last_way) {
            (true, true, _) => "▶●",
            (true, false, _) => " ●",
            (false, _, true) => "─╯  ",
            (false, _, false) => "─┤  ",
        };
        out::fit(&format!("{}{node} {}", (0..columns).rev().map(cell).collect::<String>(), row.label), width)
    };
    rows.iter().enumerate().map(line).collect::<Vec<_>>().join("\n")
}

fn rows(blueprint: &Blueprint) -> Vec<Row> {
    let mut rows = Vec::new();
    for (index, stage) in blueprint.stages.iter().enumerate() {
        let facts = [
            (index == blueprint.entry_index()).then(|| "entry".to_owned()),
            Some(stage.mode().to_string()),
            stage.max_revisits.map(|max| format!("up to {}", text::count(max + 1, "visit"))),
            if blueprint.is_terminal(index) {
                Some("ends the run".to_owned())
            } else {
                stage.allow_complete.then(|| "may end the run".to_owned())
            },
        ];
        let label = format!(
            "{} ({})",
            text::one_line(&stage.name, 80),
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        );
        rows.push(Row { label, joins: index, is_stage: true });
        for (way, to) in blueprint.ways_out(index) {
            rows.push(Row {
                label: text::one_line(&format!("to {}{}", blueprint.stages[to].name, describe(way)), 1000),
                joins: to,
                is_stage: false,
            });
        }
    }
    rows
}

fn describe(way: Way) -> String {
    let edge = match way {
        Way::Edge(edge) => edge,
        Way::FallThrough => return String::new(),
        Way::Worker => return ", as workers".to_owned(),
        Way::Merge => return ", when the workers are done".to_owned(),
    };
    let transform = match edge.transform {
        Transform::Direct => "",
        Transform::Clear => ", clearing",
        Transform::Compact => ", compacting",
        Transform::Custom { .. } => ", reshaping the context",
    };
    let condition = if edge.condition == Condition::Normal { String::new() } else { format!(" on {}", edge.condition) };
    let hint = edge.hint.as_ref().map_or(String::new(), |hint| format!(": {hint}"));
    format!("{condition}{}{transform}{hint}", if edge.gate.is_some() { ", gated" } else { "" })
}

/// Short lanes go nearest the text, so that few cross.
fn lanes(rows: &[Row], stages: usize) -> Vec<Option<Lane>> {
    let mut lanes: Vec<Option<Lane>> = vec![None; stages];
    for (index, row) in rows.iter().enumerate() {
        lanes[row.joins].get_or_insert(Lane { top: index, bottom: index, column: 0 }).bottom = index;
    }
    lanes.iter_mut().for_each(|lane| *lane = lane.filter(|lane| lane.top < lane.bottom));
    let mut shortest_first: Vec<&mut Lane> = lanes.iter_mut().flatten().collect();
    shortest_first.sort_by_key(|lane| lane.bottom - lane.top);
    let mut placed: Vec<Lane> = Vec::new();
    for lane in shortest_first {
        let overlapping = placed.iter().filter(|other| other.top <= lane.bottom && lane.top <= other.bottom);
        let taken: std::collections::HashSet<usize> = overlapping.map(|other| other.column).collect();
        lane.column = (0..).find(|column| !taken.contains(column)).unwrap_or(0);
        placed.push(*lane);
    }
    lanes
}
