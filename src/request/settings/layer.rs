//! What every setting and every group of settings can do: override another, and list itself as flags.

use clap::{Args, Command};
use std::path::PathBuf;

/// A setting as it would be typed. The name has no dashes in front, and a switch has no value.
pub struct Flag {
    pub name: String,
    pub value: Option<String>,
}

/// One setting, or a group of them, as one source gives it. The default value is one that is not given.
pub trait Layer: Clone + Default {
    fn is_given(&self) -> bool;

    fn list_flags(&self, name: &str, flags: &mut Vec<Flag>);

    fn list_paths<'a>(&'a mut self, _name: &str, _paths: &mut Vec<(String, &'a mut PathBuf)>) {}

    /// Forgets all that `above` overrides.
    fn give_way_to(&mut self, above: &Self) {
        if above.is_given() {
            *self = Self::default();
        }
    }

    /// Takes from `below` all that is not given here.
    fn fill_from(&mut self, below: &Self) {
        if !self.is_given() {
            *self = below.clone();
        }
    }

    fn flags(&self) -> Vec<Flag> {
        let mut flags = Vec::new();
        self.list_flags("", &mut flags);
        flags
    }

    /// Each path that is given, with the name of its flag.
    fn paths_mut(&mut self) -> Vec<(String, &mut PathBuf)> {
        let mut paths = Vec::new();
        self.list_paths("", &mut paths);
        paths
    }

    fn paths(&self) -> Vec<(String, PathBuf)> {
        self.clone().paths_mut().into_iter().map(|(name, path)| (name, path.clone())).collect()
    }
}

/// The type of a setting's value.
pub trait Value: Clone {
    /// Whether several values share one flag, with commas between them.
    const IS_LISTED: bool = false;

    /// The text that its flag's parser turns into this value.
    fn text(&self) -> String;

    fn path(&mut self) -> Option<&mut PathBuf> {
        None
    }
}

impl Layer for bool {
    fn is_given(&self) -> bool {
        *self
    }

    fn list_flags(&self, name: &str, flags: &mut Vec<Flag>) {
        if *self {
            flags.push(Flag { name: name.into(), value: None });
        }
    }
}

impl<T: Value> Layer for Option<T> {
    fn is_given(&self) -> bool {
        self.is_some()
    }

    fn list_flags(&self, name: &str, flags: &mut Vec<Flag>) {
        if let Some(value) = self {
            flags.push(Flag { name: name.into(), value: Some(value.text()) });
        }
    }

    fn list_paths<'a>(&'a mut self, name: &str, paths: &mut Vec<(String, &'a mut PathBuf)>) {
        if let Some(path) = self.as_mut().and_then(T::path) {
            paths.push((name.into(), path));
        }
    }
}

impl<T: Value> Layer for Vec<T> {
    fn is_given(&self) -> bool {
        !self.is_empty()
    }

    fn list_flags(&self, name: &str, flags: &mut Vec<Flag>) {
        let mut texts = Vec::from_iter(self.iter().map(T::text));
        if T::IS_LISTED && self.is_given() {
            texts = vec![texts.join(",")];
        }
        flags.extend(texts.into_iter().map(|text| Flag { name: name.into(), value: Some(text) }));
    }

    fn list_paths<'a>(&'a mut self, name: &str, paths: &mut Vec<(String, &'a mut PathBuf)>) {
        paths.extend(self.iter_mut().filter_map(T::path).map(|path| (name.into(), path)));
    }
}

/// Makes a struct of settings a [`Layer`]. It does not compile unless all the fields are listed.
///
/// After them come any sets of alternatives, in brackets. One setting of such a set overrides all of the set.
macro_rules! group {
    ($group:ty: $($field:ident)* $([$($alternative:ident)*])*) => {
        impl Layer for $group {
            fn is_given(&self) -> bool {
                let Self { $($field),* } = self;
                $($field.is_given())||*
            }

            fn list_flags(&self, _: &str, flags: &mut Vec<super::layer::Flag>) {
                $(self.$field.list_flags(&super::layer::flag_name(stringify!($field)), flags);)*
            }

            fn list_paths<'a>(&'a mut self, _: &str, paths: &mut Vec<(String, &'a mut std::path::PathBuf)>) {
                $(self.$field.list_paths(&super::layer::flag_name(stringify!($field)), paths);)*
            }

            fn give_way_to(&mut self, above: &Self) {
                $(self.$field.give_way_to(&above.$field);)*
                $(if $(above.$alternative.is_given())||* {
                    $(self.$alternative = Default::default();)*
                })*
            }

            fn fill_from(&mut self, below: &Self) {
                $(self.$field.fill_from(&below.$field);)*
            }
        }
    };
}

/// Makes each of these enums a [`Value`], which is spelt as clap spells it.
macro_rules! choices {
    ($($choice:ty),*) => {$(
        impl super::layer::Value for $choice {
            fn text(&self) -> String {
                clap::ValueEnum::to_possible_value(self).map(|value| value.get_name().into()).unwrap_or_default()
            }
        }
    )*};
}

pub(super) use {choices, group};

/// The flag of a field, or of a key in a file.
pub fn flag_name(field: &str) -> String {
    field.trim_start_matches("r#").replace('_', "-")
}

/// The names of all the flags of a group.
pub fn keys_of<T: Args>() -> Vec<String> {
    T::augment_args(Command::new("")).get_arguments().filter_map(|arg| arg.get_long()).map(String::from).collect()
}
