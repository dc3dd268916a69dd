//! Moves each pure instruction into the branch that alone needs it, and drops those that none does.
//!
//! The builder hoists as far as operands allow. That is right for loops, but would make the common
//! side of a branch pay for the rare one.

use rustc_hash::FxHashMap;

use super::{Instruction, Reg, Statement};

/// The one side of one `If` that uses a register, counted from the block's end, if that is all.
type Users = FxHashMap<Reg, Option<(usize, bool)>>;

pub(super) fn sink(block: &mut Vec<Statement>) {
    let mut users = Users::default();
    let mut kept = Vec::new();
    // For each side of each `If`, what moves into it, the last first.
    let mut sunk = FxHashMap::<_, Vec<_>>::default();
    for mut statement in std::mem::take(block).into_iter().rev() {
        let mut place = None;
        match &mut statement {
            Statement::Let(reg, instruction) => match users.get(reg) {
                None => continue,
                Some(&only) => place = only.filter(|_| is_pure(instruction)),
            },
            Statement::If { then, otherwise, .. } => {
                for (side, is_then) in [(then, true), (otherwise, false)] {
                    note_all(side, &mut users, Some((kept.len(), is_then)));
                }
            }
            Statement::Loop { body, .. } => note_all(body, &mut users, None),
            _ => {}
        }
        note(&statement, &mut users, place);
        match place {
            Some(side) => sunk.entry(side).or_default().push(statement),
            None => kept.push(statement),
        }
    }
    for (position, statement) in kept.iter_mut().enumerate() {
        match statement {
            Statement::If { then, otherwise, .. } => {
                for (side, is_then) in [(then, true), (otherwise, false)] {
                    side.splice(..0, sunk.remove(&(position, is_then)).into_iter().flatten().rev());
                    sink(side);
                }
            }
            Statement::Loop { body, .. } => sink(body),
            _ => {}
        }
    }
    block.extend(kept.into_iter().rev());
}

fn is_pure(instruction: &Instruction) -> bool {
    match instruction {
        Instruction::Load { .. } | Instruction::Read(_) => false,
        Instruction::Gpu(op, _) => !op.is_collective(),
        _ => true,
    }
}

fn note_all(block: &[Statement], users: &mut Users, place: Option<(usize, bool)>) {
    for statement in block {
        note(statement, users, place);
        match statement {
            Statement::If { then, otherwise, .. } => {
                for side in [then, otherwise] {
                    note_all(side, users, place);
                }
            }
            Statement::Loop { body, .. } => note_all(body, users, place),
            _ => {}
        }
    }
}

/// Records that a statement's own operands are used at `place`.
fn note(statement: &Statement, users: &mut Users, place: Option<(usize, bool)>) {
    let mut used = |regs: &[Option<Reg>]| {
        for &reg in regs.iter().flatten() {
            users
                .entry(reg)
                .and_modify(|known| *known = known.filter(|_| *known == place))
                .or_insert(place);
        }
    };
    use Instruction::*;
    match *statement {
        Statement::Let(_, Argument(_) | Constant(_) | Lanes | Read(_)) | Statement::Fence => {}
        Statement::Let(_, Splat(a) | Extract(a, _) | Any(a) | Unary(_, a) | Convert(_, a))
        | Statement::Assign(_, a)
        | Statement::Prefetch(a)
        | Statement::If { condition: a, .. } => used(&[Some(a)]),
        Statement::Let(
            _,
            Shuffle(a, b, _)
            | Binary(_, a, b)
            | Compare(_, a, b)
            | Element { base: a, index: b, .. },
        )
        | Statement::Stream { address: a, value: b } => used(&[a, b].map(Some)),
        Statement::Let(_, Fma(a, b, c) | Dot(_, a, b, c) | Select(a, b, c))
        | Statement::Loop { start: a, end: b, step: c, .. } => used(&[a, b, c].map(Some)),
        Statement::Let(_, Gpu(_, ref operands)) | Statement::Gpu(_, ref operands) => {
            for &operand in operands.iter() {
                used(&[Some(operand)]);
            }
        }
        Statement::Let(_, Load { address, mask }) => used(&[Some(address), mask]),
        Statement::Store { address, value, mask } => used(&[Some(address), Some(value), mask]),
    }
}
