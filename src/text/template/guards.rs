//! Makes a compiled template pay for its operands before it uses them.
//!
//! MiniJinja's fuel pays for steps and for new data. But a value can share its parts, as `[a, a]` does, or be lazy, or
//! hold itself, so printing, comparing or freeing a cheap value can take any time, memory or stack. A guard before each
//! such instruction measures the operands in full.

use std::time::{Duration, Instant};

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};

use super::{charge, failure};
use crate::text::MAX_TEXT_BYTES;

/// Above the 128 levels that a chat's JSON can have.
const MAX_DEPTH: usize = 160;
/// For uses that copy nothing. Real templates repeat them for each message, as when they grow a list.
const READING_DISCOUNT: usize = 8;
const ITEM_BYTES: usize = 32;
/// A last resort, for work that the fuel underrates.
const MAX_TIME: Duration = Duration::from_secs(10);

/// How a guard treats an operand.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// Its items are not looked into.
    Surface,
    Whole,
    /// Whole, and it may be kept in another value.
    Stored,
    /// Whole, and once for each item of the first operand.
    PerItem,
}

/// A filter, with a name that no template can spell, for the first operand and for the others.
type Guard = (&'static str, Use, Use);

const SURFACES: Guard = ("$surfaces", Use::Surface, Use::Surface);
const WHOLES: Guard = ("$wholes", Use::Whole, Use::Whole);
const ITEMS: Guard = ("$items", Use::Stored, Use::Stored);
const METHOD: Guard = ("$method", Use::Whole, Use::Stored);
const LOOKUP: Guard = ("$lookup", Use::Surface, Use::Stored);
const ASSIGNMENT: Guard = ("$assignment", Use::Stored, Use::Surface);
const MAPPING: Guard = ("$mapping", Use::Whole, Use::PerItem);
/// A sum of lists copies what it has so far for each item.
const SUM: Guard = ("$sum", Use::PerItem, Use::PerItem);

/// Filters that apply their arguments to each item.
const MAPPERS: [&str; 11] =
    ["map", "select", "reject", "selectattr", "rejectattr", "groupby", "sort", "unique", "min", "max", "join"];
/// Filters, tests and methods that never look into the items of their subject.
const SUPERFICIAL: [&str; 11] =
    ["length", "count", "default", "first", "last", "iterable", "sequence", "items", "get", "keys", "values"];
const TYPE_TESTS: [&str; 8] = ["defined", "undefined", "none", "string", "mapping", "number", "true", "false"];

pub(super) fn install(environment: &mut Environment) {
    for (name, first, others) in [SURFACES, WHOLES, ITEMS, METHOD, LOOKUP, ASSIGNMENT, MAPPING, SUM] {
        environment.add_filter(name, move |state: &mut State, operands: Value| {
            if state.get_or_insert_extension_with(Instant::now).elapsed() > MAX_TIME {
                return Err(failure(format_args!("it ran past the limit of {MAX_TIME:?}")));
            }
            let subject = || operands.get_item_by_index(0);
            let items = if others == Use::PerItem { count_items(&subject()?)? } else { 1 };
            let uses = std::iter::once(first).chain(std::iter::repeat(others));
            let admitted = operands.try_iter()?.zip(uses).map(|(operand, usage)| admit(state, operand, usage, items));
            admitted.collect::<Result<Value, _>>()
        });
    }
}

/// Charges for an operand. A lazy sequence is written out, since it can hide others that it was made from.
fn admit(state: &State, mut operand: Value, usage: Use, items: usize) -> Result<Value, Error> {
    let is_plain = operand.downcast_object_ref::<Vec<Value>>().is_some() || operand.is_tuple();
    if matches!(operand.kind(), ValueKind::Seq | ValueKind::Iterable) && !is_plain {
        let paid = operand.try_iter()?.map(|item| state.consume_fuel(1).map(|()| item));
        operand = paid.collect::<Result<_, _>>()?;
    }
    match usage {
        Use::Surface => charge(state, operand.as_str().map_or(0, str::len))?,
        // Keyword arguments count as operands of their own, and a namespace by what it holds now.
        _ if operand.is_kwargs() || usage == Use::Whole && can_change(&operand) => {
            let inner = if operand.is_kwargs() { usage } else { Use::Stored };
            for (_, item) in operand.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten() {
                admit(state, item, inner, items)?;
            }
        }
        Use::Whole => charge(state, size(&operand)?)?,
        Use::Stored => charge(state, size(&operand)? / READING_DISCOUNT)?,
        Use::PerItem => charge(state, size(&operand)?.saturating_mul(items) / READING_DISCOUNT)?,
    }
    Ok(operand)
}

/// Whether it is a namespace or a loop, which could come to hold itself after it was measured.
fn can_change(value: &Value) -> bool {
    let is_fixed = |name: &str| name.starts_with("indexmap::") || name.ends_with("::Macro");
    let is_other = value.as_object().is_some_and(|object| !is_fixed(object.type_name()));
    value.kind() == ValueKind::Map && is_other && !value.is_kwargs()
}

/// At every level, since one filter can apply another to each item.
fn count_items(value: &Value) -> Result<usize, Error> {
    Ok(if can_change(value) || value.as_str().is_some() { value.len().unwrap_or(1) } else { size(value)? / ITEM_BYTES })
}

/// About the bytes of a value, if it shared no parts.
pub(super) fn size(value: &Value) -> Result<usize, Error> {
    fn add(value: &Value, depth: usize, total: &mut usize) -> Result<(), Error> {
        *total += ITEM_BYTES + value.as_str().map_or(0, str::len);
        if *total > MAX_TEXT_BYTES || depth > MAX_DEPTH {
            return Err(failure(format_args!(
                "a value passes the limit of {MAX_TEXT_BYTES} bytes or {MAX_DEPTH} levels"
            )));
        }
        if can_change(value) {
            return Err(failure("it puts a namespace or a loop inside another value"));
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        let add = |item| add(&item, depth + 1, total);
        match value.kind() {
            ValueKind::Map => object.try_iter_pairs().into_iter().flatten().flat_map(<[_; 2]>::from).try_for_each(add),
            _ => object.try_iter().into_iter().flatten().try_for_each(add),
        }
    }
    let mut total = 0;
    add(value, 0, &mut total).map(|()| total)
}

/// A copy of `program` with guards, and with its jumps moved to match.
pub(super) fn guarded<'s>(program: &Instructions<'s>) -> Result<Instructions<'s>, Error> {
    use Instruction::*;
    let (mut guarded, mut addresses) = (Instructions::new(program.name(), program.source()), Vec::new());
    let mut length = 0;
    for (address, instruction) in (0..).map_while(|address| Some((address, program.get(address)?))) {
        addresses.push(length);
        let line = program.get_line(address).unwrap_or_default() as u16;
        let mut add = |instruction| length = guarded.add_with_line(instruction, line) + 1;
        match guard_of(instruction)? {
            None | Some((_, Some(0))) => {}
            Some(((guard, ..), count)) => {
                // Unpacking leaves a count above the operands.
                [BuildList(count), ApplyFilter(guard, Some(1), !0), UnpackLists(1)].into_iter().for_each(&mut add);
                count.into_iter().for_each(|_| add(DiscardTop));
            }
        }
        add(instruction.clone());
    }
    addresses.push(length);
    for address in 0..length {
        if let Some(Jump(to) | JumpIfFalse(to) | JumpIfFalseOrPop(to) | JumpIfTrueOrPop(to) | Iterate(to))
        | Some(BuildMacro(_, to, _)) = guarded.get_mut(address)
        {
            *to = addresses[*to as usize];
        }
    }
    Ok(guarded)
}

/// The guard of an instruction, and how many operands it has. Without a count, that is on top of the stack.
fn guard_of(instruction: &Instruction) -> Result<Option<(Guard, Option<usize>)>, Error> {
    use Instruction::*;
    Ok(Some(match *instruction {
        CallBlock(_) | LoadBlocks | Include(_) | FastSuper => return Err(failure("it uses blocks or other templates")),
        PerformTest(name, Some(1), _) if TYPE_TESTS.contains(&name) => return Ok(None),
        ApplyFilter("sum", count, _) => (SUM, count.map(usize::from)),
        ApplyFilter(name, count, _) if MAPPERS.contains(&name) => (MAPPING, count.map(usize::from)),
        // A list's `count` method compares items, while the filter of that name gives the length.
        CallMethod("count", count) => (METHOD, count.map(usize::from)),
        ApplyFilter(name, count, _) | PerformTest(name, count, _) | CallMethod(name, count) => {
            (if SUPERFICIAL.contains(&name) { LOOKUP } else { METHOD }, count.map(usize::from))
        }
        CallFunction(_, count) | CallObject(count) => (WHOLES, count.map(usize::from)),
        BuildKwargs(pairs) => (WHOLES, Some(2 * pairs)),
        MergeKwargs(count) => (WHOLES, Some(count)),
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) | StringConcat => (WHOLES, Some(2)),
        Emit => (WHOLES, Some(1)),
        BuildList(count) | BuildTuple(count) => (ITEMS, count),
        BuildMap(pairs) => (ITEMS, Some(2 * pairs)),
        SetAttr(_) => (ASSIGNMENT, Some(2)),
        GetItem => (LOOKUP, Some(2)),
        Slice => (SURFACES, Some(4)),
        Add | Mul => (SURFACES, Some(2)),
        PushLoop(_) | UnpackList(_) => (SURFACES, Some(1)),
        _ => return Ok(None),
    }))
}
