//! No source file imports in a circle.
//!
//! A file depends on the files that define the items which it names. Re-exports are followed to the definition, and
//! unit tests do not count. A method call names no file, so it is not seen.

#[path = "common/paths.rs"]
mod paths;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, Token, UseTree, Visibility};

/// The segments of a path. For a module, they start below the crate's root.
type Path = Vec<String>;

/// What one file declares, and the paths that it names.
#[derive(Default)]
struct Module {
    file: String,
    items: BTreeSet<String>,
    imports: BTreeMap<String, Path>,
    globs: Vec<Path>,
    mentions: Vec<Path>,
}

impl Module {
    fn import(&mut self, tree: &UseTree, prefix: &[String], is_reexport: bool) {
        let below = |name: &syn::Ident| {
            if name == "self" && !prefix.is_empty() { prefix.to_vec() } else { [prefix, &[name.to_string()]].concat() }
        };
        let (name, path) = match tree {
            UseTree::Path(path) => return self.import(&path.tree, &below(&path.ident), is_reexport),
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.import(tree, prefix, is_reexport)),
            UseTree::Name(leaf) => (below(&leaf.ident).pop().unwrap(), below(&leaf.ident)),
            UseTree::Rename(leaf) => (leaf.rename.to_string(), below(&leaf.ident)),
        };
        // A trait may be imported for its methods, and never be named again.
        if !is_reexport {
            self.mentions.push(path.clone());
        }
        self.imports.insert(name, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Mod(item) => (&item.attrs, None),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Use(item) => (&item.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if !is_for_tests(attributes) {
            self.items.extend(name.map(ToString::to_string));
            visit::visit_item(self, item);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(&item.tree, &[], !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// Most macros take a list of expressions.
    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        for argument in call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated).unwrap_or_default() {
            self.visit_expr(&argument);
        }
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|condition| condition.parse_args::<syn::Ident>().is_ok_and(|name| name == "test"))
}

/// What a path names.
enum Named {
    Module(Path),
    /// An item, with the module that defines it.
    Item(Path, String),
}

/// For each file: the files that it depends on, each with the items that it takes from there.
type Dependencies<'a> = BTreeMap<&'a str, BTreeMap<&'a str, BTreeSet<String>>>;

struct Crate(BTreeMap<Path, Module>);

impl Crate {
    /// Parses `lib.rs` and every module below it. `read` gives the text of a file, if it exists.
    fn parse(read: impl Fn(&str) -> Option<String>) -> Self {
        let (mut modules, mut unread) = (BTreeMap::new(), vec![Path::new()]);
        while let Some(path) = unread.pop() {
            let stem = if path.is_empty() { "lib".into() } else { path.join("/") };
            let files = [format!("{stem}.rs"), format!("{stem}/mod.rs")];
            let (text, file) = files.into_iter().find_map(|file| Some((read(&file)?, file))).expect(&stem);
            let syntax = syn::parse_file(&text).expect(&file);
            for item in &syntax.items {
                if let Item::Mod(child) = item
                    && child.content.is_none()
                    && !is_for_tests(&child.attrs)
                {
                    unread.push([&path[..], &[child.ident.to_string()]].concat());
                }
            }
            let mut module = Module { file, ..Module::default() };
            module.visit_file(&syntax);
            modules.insert(path, module);
        }
        Self(modules)
    }

    /// Follows a path as the code of `scope` writes it. `None` if it leads out of the crate, or to a local name.
    /// `visited` ends the search among globs that import one another.
    fn resolve(&self, scope: &Path, path: &[String], visited: &[(&Path, &str)]) -> Option<Named> {
        let mut module = scope.clone();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                _ => match self.look_up(&module, name, index + 1 == path.len(), visited)? {
                    Named::Module(inner) => module = inner,
                    item => return Some(item),
                },
            }
        }
        Some(Named::Module(module))
    }

    /// A function may have the name of a module, and is then what the last segment of a path means.
    fn look_up(&self, scope: &Path, name: &str, is_last: bool, visited: &[(&Path, &str)]) -> Option<Named> {
        let (module, child) = (&self.0[scope], [&scope[..], &[name.into()]].concat());
        let is_bound = module.items.contains(name) || module.imports.contains_key(name);
        if self.0.contains_key(&child) && !(is_last && is_bound) {
            return Some(Named::Module(child));
        }
        if module.items.contains(name) {
            return Some(Named::Item(scope.clone(), name.into()));
        }
        if visited.contains(&(scope, name)) {
            return None;
        }
        let visited = [visited, &[(scope, name)]].concat();
        if let Some(path) = module.imports.get(name) {
            return self.resolve(scope, path, &visited);
        }
        module.globs.iter().find_map(|glob| match self.resolve(scope, glob, &visited)? {
            Named::Module(source) => self.look_up(&source, name, is_last, &visited),
            Named::Item(..) => None,
        })
    }

    fn dependencies(&self) -> Dependencies<'_> {
        let mut dependencies = Dependencies::new();
        for (scope, module) in &self.0 {
            let own = dependencies.entry(&module.file).or_default();
            for path in BTreeSet::from_iter(&module.mentions) {
                if let Some(Named::Item(source, item)) = self.resolve(scope, path, &[])
                    && source != *scope
                {
                    own.entry(&self.0[&source].file).or_default().insert(item);
                }
            }
        }
        dependencies
    }

    /// The shortest circle through each file that is in one, as `a.rs -(Item)-> b.rs -(item)-> a.rs`.
    fn circles(&self) -> BTreeSet<String> {
        let (dependencies, mut circles) = (self.dependencies(), BTreeSet::new());
        for file in dependencies.keys() {
            let Some(mut files) = shortest_circle(&dependencies, file) else { continue };
            // Every file of a circle finds it, so it is always written from the same one.
            let first = (0..files.len()).min_by_key(|&index| files[index]).unwrap();
            files.rotate_left(first);
            let mut text = files[0].to_owned();
            for (from, to) in files.iter().zip(files.iter().cycle().skip(1)) {
                let items = Vec::from_iter(dependencies[from][to].iter().cloned()).join(", ");
                text += &format!(" -({items})-> {to}");
            }
            circles.insert(text);
        }
        circles
    }
}

fn shortest_circle<'a>(dependencies: &Dependencies<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut routes, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(route) = routes.pop_front() {
        for &next in dependencies[route.last()?].keys() {
            if next == start {
                return Some(route);
            }
            if seen.insert(next) {
                routes.push_back([&route[..], &[next]].concat());
            }
        }
    }
    None
}

fn assert_no_circle_in(folder: &str) {
    let root = paths::in_checkout(folder);
    let sources = Crate::parse(|file| std::fs::read_to_string(root.join(file)).ok());
    assert!(sources.dependencies().values().map(BTreeMap::len).sum::<usize>() > 100);
    let circles = Vec::from_iter(sources.circles());
    assert!(circles.is_empty(), "files in {folder} import in a circle:\n{}", circles.join("\n"));
}

#[test]
fn no_file_of_h3run_imports_in_a_circle() {
    assert_no_circle_in("src");
}

#[test]
fn no_file_of_the_planner_imports_in_a_circle() {
    assert_no_circle_in("plan/src");
}

fn circles_among(files: &[(&str, &str)]) -> Vec<String> {
    let read = |wanted: &str| files.iter().find(|(file, _)| *file == wanted).map(|(_, text)| text.to_string());
    Vec::from_iter(Crate::parse(read).circles())
}

#[test]
fn a_circle_is_found_through_re_exports_globs_and_macros() {
    let files = [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A as Renamed; pub use b::*;"),
        ("a.rs", "use crate::{B}; pub struct A(B);"),
        ("b.rs", "use super::c; pub struct B; fn b() { assert!(c::c()) }"),
        ("c.rs", "pub fn c() -> bool { crate::Renamed::is_so() }"),
    ];
    assert_eq!(circles_among(&files), ["a.rs -(B)-> b.rs -(c)-> c.rs -(A)-> a.rs"]);
}

#[test]
fn a_child_and_its_parent_are_a_circle_only_if_each_uses_the_other() {
    let with_parent = |text| {
        circles_among(&[("lib.rs", "mod a;"), ("a/mod.rs", text), ("a/b.rs", "use super::A; pub fn b(_: A) {}")])
    };
    assert_eq!(with_parent("mod b; pub struct A; fn a() { b::b(A) }"), ["a/b.rs -(A)-> a/mod.rs -(b)-> a/b.rs"]);
    assert_eq!(with_parent("mod b; pub struct A; pub use b::b;"), [""; 0]);
    assert_eq!(with_parent("mod b; pub struct A; #[cfg(test)] mod tests { use crate::a::b::b; }"), [""; 0]);
}
