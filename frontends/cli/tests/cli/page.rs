//! `opweld explain --html`

use itertools::Itertools;

use crate::sandbox::{Sandbox, assert_has, every_cpu};

fn page(sandbox: &Sandbox, options: &str) -> String {
    sandbox.succeeds(&format!("explain {options} --html page.html"), &["wrote page.html"]);
    String::from_utf8(sandbox.read("page.html")).unwrap()
}

#[test]
fn equal_layers_are_shown_once() {
    let sandbox = Sandbox::new();
    let layer = |i| format!("p{i} = matmul(x{i}, w)  x{} = rms_norm(p{i})", i + 1);
    let layers = (0..30).map(layer).join("\n");
    sandbox.write(
        "deep.ow",
        format!(
            "graph deep(x: f32[n, 64], w: f32[64, 64]) -> (x30) {{ x0 = rms_norm(x) {layers} }}"
        ),
    );
    for target in every_cpu() {
        let page = page(&sandbox, &format!("deep.ow --precision bf32 {target}"));
        let cards = page.matches("id=\"launch-").count();
        assert!((2..=10).contains(&cards), "{cards} cards");
        assert_has(&page, &["bf32", "needs whole rows", "Kernel IR", "Assembly", "n = 64", "p29"]);
        assert!((28..=30).any(|times| page.contains(&format!("× {times}"))));

        // Every link leads to a place in the page, and nothing is fetched.
        for link in page.split("href=\"").skip(1).map(|rest| rest.split('"').next().unwrap()) {
            assert!(
                page.contains(&format!("id=\"{}\"", link.strip_prefix('#').unwrap())),
                "{link}"
            );
        }
        assert!(!page.contains("src=") && !page.contains("url("));
    }
}

#[test]
fn the_work_is_that_of_the_inputs() {
    // Four multiplications, of four floats into four.
    for target in every_cpu() {
        let page = page(&Sandbox::new(), &format!("scale.ow --inputs scale.npz {target}"));
        assert_has(&page, &["... = 2, n = 2", "4 FLOP on 32 B, bound by memory"]);
    }
}

#[test]
fn a_page_does_not_replace_a_graph() {
    Sandbox::new().fails(1, "explain --html scale.ow linear.ow", &["report.html", "scale.ow"]);
}
