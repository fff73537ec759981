//! The reference page comes from the declarations. `LAZULI_UPDATE_DOCS=1` rewrites its tables.

use std::fs;

use lazuli_services_plan::annotation;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/annotations.md");
const MARK: &str = "<!-- The rest of this page is generated from crates/services/plan/src/parse/annotation.rs. -->\n";

#[test]
fn all_of_upstreams_annotations_are_declared() {
    assert_eq!(annotation::all().count(), 45, "upstream has 45; add any new one to this count");
}

#[test]
fn the_page_lists_every_annotation() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (introduction, tables) = page.split_once(MARK).unwrap();
    if std::env::var_os("LAZULI_UPDATE_DOCS").is_some() {
        return fs::write(PAGE, [introduction, MARK, &annotation::reference()].concat()).unwrap();
    }
    assert_eq!(tables, annotation::reference(), "run this test with LAZULI_UPDATE_DOCS=1");
}
