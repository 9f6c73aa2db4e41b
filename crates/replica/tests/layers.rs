//! The order of the crate's modules, which its front page shows.

use std::path::{Path, PathBuf};

/// A module may import only from earlier rows.
const LAYERS: [&[&str]; 10] = [
    &["protocol"],
    &["config", "error"],
    &["storage"],
    &["interface"],
    &["work"],
    &["ordering", "execution"],
    &["crash", "byzantine"],
    &["replica"],
    &["driver"],
    &["lib"],
];

fn sources(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

fn layer_of(module: &str) -> usize {
    LAYERS
        .iter()
        .position(|layer| layer.contains(&module))
        .unwrap_or_else(|| panic!("{module} is in no layer"))
}

/// The modules that `code` of `module` names, although it must not. Tests and comments may name any.
fn forbidden_imports<'a>(module: &str, code: &'a str) -> Vec<&'a str> {
    let lines = code.lines().take_while(|&line| line != "mod tests {");
    let paths = lines
        .filter(|line| !line.trim_start().starts_with("//"))
        .flat_map(|line| line.split("crate::").skip(1));
    let imported = paths.map(|path| path.split(|c: char| !c.is_alphanumeric()).next().unwrap());
    imported.filter(|&other| other != module && layer_of(other) >= layer_of(module)).collect()
}

#[test]
fn each_module_imports_only_from_those_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let is_code = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs")
    };
    for path in sources(&root).into_iter().filter(is_code) {
        let module = Path::new(path.strip_prefix(&root).unwrap().iter().next().unwrap())
            .file_stem()
            .unwrap();
        let code = std::fs::read_to_string(&path).unwrap();
        assert_eq!(
            forbidden_imports(module.to_str().unwrap(), &code),
            [""; 0],
            "{}",
            path.display()
        );
    }
}

#[test]
fn an_import_of_execution_by_ordering_would_be_found() {
    let code = "use crate::execution::Executor;\nuse crate::work::Work;";
    assert_eq!(forbidden_imports("ordering", code), ["execution"]);
}
