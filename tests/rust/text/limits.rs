//! Templates that would run or grow without bound, and long chats that must still fit.

use serde_json::json;
use tenon::ErrorKind::Template;

use super::{ask, qwen, with_template};
use crate::common::*;

/// Starts `n.x` as `start`, sets it to `step` many times, and then runs `end`.
fn iterated(start: &str, step: &str, times: usize, end: &str) -> String {
    let body = format!("{{% for _ in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}");
    format!("{{% set n = namespace(x={start}) %}}{body}{end}")
}

/// Long enough to bring a template four million units of fuel.
fn long_chat() -> String {
    ask(&"a".repeat(500_000))
}

#[track_caller]
fn assert_refused(source: &str, cause: &str) {
    let tokenizer = with_template(source);
    let outcome = std::thread::Builder::new().stack_size(64 << 10).spawn(move || tokenizer.render_chat(&long_chat()));
    let outcome = outcome.unwrap().join().unwrap();
    assert!(outcome.is_err(), "{source:.200}");
    assert_fails(outcome, Template, &[cause]);
}

#[test]
fn values_cannot_grow_without_bound() {
    for (start, step) in [
        ("'a'", "n.x ~ n.x"),
        ("'a'", "n.x + n.x"),
        ("[1]", "n.x + n.x"),
        ("[1]", "n.x * 2"),
        ("1", "[n.x, n.x]"),
        ("1", "dict(a=n.x, b=n.x)"),
        ("'aa'", "n.x.replace('a', n.x)"),
        ("'aa'", "n.x.join(n.x)"),
        ("'\"'", "n.x | tojson"),
    ] {
        assert_refused(&iterated(start, step, 99, "{{ n.x }}"), "limit");
    }
}

#[test]
fn one_step_cannot_multiply_its_operands() {
    for step in [
        "[big] * 99999",
        "([big] * 99999) | join",
        "'{:99999999999}'.format(1)",
        "'%99999999999d' | format(1)",
        "('{0}' * 99999).format(big)",
        "['%(a)s' * 99999] | map('format', {'a': big}) | list",
        "(big * 9).split('a')",
        "big.strip('b' * 999999 ~ 'a')",
        "[big] | map('trim', 'b' * 999999 ~ 'a') | list",
        "range(99999) | list | tojson(separators=(big, big))",
        "range(99999) | join(big)",
        "([{}] * 99999) | selectattr(big) | list",
        "([{}] * 99999) | groupby('a', default=big)",
        "([[1] * 999] * 999) | select('in', [[2] * 999] * 999) | list",
        "([[1] * 999] * 999) | sum(start=[])",
        "'a\nb' | indent(99999999999)",
        "[1] | batch(99999999999, 0)",
        "[1] | slice(99999999999)",
        "strftime_now('%255Y' * 999999)",
    ] {
        assert_refused(&format!("{{% set big = 'a' * 999999 %}}{{{{ {step} }}}}"), "limit");
    }
}

#[test]
fn loops_run_out_of_fuel() {
    for body in ["", &"x".repeat(999), "{% if a == b %}{% endif %}", "{% set c = a[-1] %}"] {
        let start = "{% set a = 'a' * 999999 %}{% set b = 'a' * 999999 %}";
        let nested =
            format!("{{% for i in range(9999) %}}{{% for j in range(9999) %}}{body}{{% endfor %}}{{% endfor %}}");
        assert_refused(&format!("{start}{nested}"), "fuel");
    }
}

#[test]
fn nothing_nests_deeply_or_holds_itself() {
    for step in ["[n.x]", "{'a': n.x}", "(n.x,)", "n.x | batch(1)"] {
        assert_refused(&iterated("[1]", step, 99999, ""), "levels");
    }
    for step in ["n", "[n]", "namespace(x=n.x)", "dict(a=n)", "loop", "loop.changed(loop)"] {
        assert_refused(&iterated("1", step, 9, "{{ n }}"), "inside another value");
    }
    // Each lazy step would wrap the one before.
    for step in ["n.x[0:]", "n.x | reverse", "[n.x][0:0]"] {
        let tokenizer = with_template(&iterated("[]", step, 50000, "{{ n.x }}"));
        assert_eq!(tokenizer.render_chat(&long_chat()).unwrap(), "[]");
    }
    assert_refused("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion");
    assert_refused("{% include 'default' %}", "other templates");
}

#[test]
fn a_source_cannot_overflow_the_compiler() {
    for link in ["+a", "|d", ".a", "[0]", " if a", " and a"] {
        assert_refused(&format!("{{{{ a{} }}}}", link.repeat(50_000)), "limit");
    }
    assert_refused(&format!("{{{{ {}a }}}}", "(".repeat(2000)), "recursion");
    assert_refused(&"{% if a %}".repeat(9999), "recursion");
    assert_refused(&format!("{{% if a %}}{}{{% endif %}}", "{%elif a%}".repeat(50_000)), "elif");
    assert_refused(&"a".repeat(1 << 20), "limit");
    let longest =
        format!("{{% if a %}}{}{{% else %}}{{{{ {}1 }}}}{{% endif %}}", "{%elif a%}".repeat(1024), "not ".repeat(4090));
    assert_eq!(with_template(&longest).render_chat(&ask("")).unwrap(), "True");
}

#[test]
fn a_chat_of_ten_thousand_messages_fits() {
    let turn = [json!({"role": "user", "content": "a".repeat(400)}), json!({"role": "assistant", "content": "Yes."})];
    let chat = json!(turn.iter().cycle().take(10_000).collect::<Vec<_>>());
    assert_eq!(qwen().0.render_chat(&chat.to_string()).unwrap().matches("<|im_end|>").count(), 10_000);
}

#[test]
fn a_short_chat_pays_for_little_memory() {
    let tokenizer = with_template("{% set big = 'a' * 17000000 %}done");
    assert_fails(tokenizer.render_chat(&ask("")), Template, &["fuel"]);
    assert_eq!(tokenizer.render_chat(&long_chat()).unwrap(), "done");
}

#[test]
fn a_template_may_look_ahead_from_each_of_a_thousand_messages() {
    let later = "{% for later in messages[loop.index:] %}{% if later.role == 'tool' %}!{% endif %}{% endfor %}";
    let tokenizer = with_template(&format!("{{% for message in messages %}}{later}.{{% endfor %}}"));
    let chat = json!(vec![json!({"role": "user"}); 1000]);
    assert_eq!(tokenizer.render_chat(&chat.to_string()).unwrap(), ".".repeat(1000));
}
