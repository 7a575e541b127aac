//! Keeps the structs that the host passes to kernels identical to their CUDA declarations.
//!
//! [`cuda_structs!`] declares a struct and records its layout. [`assertions`] turns the layouts into C++ that is
//! compiled with the kernels. So if a field is added, removed, moved or retyped on one side only, NVRTC fails and names
//! the struct.

use super::family::Family;
use std::collections::BTreeSet;
use std::fmt::Write;

/// The most that every supported GPU can pass to a kernel.
pub const PARAMS_BYTES_MAX: usize = 4096;

/// A type that can be a field of a struct that a kernel takes.
pub trait CudaType: Copy {
    /// The same type in `kernels/`.
    const NAME: &str;
}

/// A struct that is the only parameter of each kernel in `KERNELS`.
pub trait Params: CudaType {
    const KERNELS: &[(Family, &str)];
}

pub struct StructLayout {
    pub name: &'static str,
    pub bytes: usize,
    pub fields: Vec<FieldLayout>,
    /// The kernels whose parameter this struct is.
    pub kernels: &'static [(Family, &'static str)],
}

pub struct FieldLayout {
    pub name: &'static str,
    pub cuda_type: &'static str,
    pub offset_bytes: usize,
}

/// Implements [`CudaType`] for each `RustType => "CUDA type"`.
macro_rules! cuda_types {
    ($($type:ty => $name:expr),* $(,)?) => {$(
        impl $crate::runtime::cuda::layout::CudaType for $type {
            const NAME: &str = $name;
        }
    )*};
}

/// The [`StructLayout`] of a struct. Leaving out one of its fields is a compile error.
macro_rules! layout_of {
    ($name:ident { $($field:ident),* } $(for $($family:expr => $kernel:ident),+)?) => {{
        use $crate::runtime::cuda::layout::{CudaType, FieldLayout, StructLayout, cuda_type_of};
        let _has_no_other_fields = |$name { $($field: _),* }: $name| ();
        StructLayout {
            name: <$name as CudaType>::NAME,
            bytes: size_of::<$name>(),
            fields: vec![$(FieldLayout {
                name: stringify!($field),
                cuda_type: cuda_type_of(|value: $name| value.$field),
                offset_bytes: std::mem::offset_of!($name, $field),
            }),*],
            kernels: &[$($(($family, stringify!($kernel))),+)?],
        }
    }};
}

/// Declares `#[repr(C)]` structs, and a function `layouts` that describes them. Each item has one of two forms:
///
/// - `struct Name for Family[kernel, other_kernel] { .. }` is the parameter of those kernels of that [`Family`], and has
///   the same name in CUDA. Several families may follow one another.
/// - `struct Name as "CudaName" { .. }` can be a field of other structs.
///
/// A last item, `extern { Name { field, .. }, .. }`, lists `#[repr(C)]` structs that are declared elsewhere.
macro_rules! cuda_structs {
    (
        $($(#[$meta:meta])* struct $name:ident $(as $cuda_name:literal)? $(for $($family:ident[$($kernel:ident),+]),+)? {
            $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
        })*
        $(extern { $($foreign:ident { $($foreign_field:ident),* $(,)? }),* $(,)? })?
    ) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $($(#[$field_meta])* pub $field: $type,)*
            }

            static_assertions::const_assert!(size_of::<$name>() <= $crate::runtime::cuda::layout::PARAMS_BYTES_MAX);

            $($crate::runtime::cuda::layout::cuda_types!($name => $cuda_name);)?
            $(
                $crate::runtime::cuda::layout::cuda_types!($name => stringify!($name));
                impl $crate::runtime::cuda::layout::Params for $name {
                    const KERNELS: &[(Family, &str)] = &[$($((Family::$family, stringify!($kernel))),+),+];
                }
            )?
        )*
        $($crate::runtime::cuda::layout::cuda_types!($($foreign => stringify!($foreign)),*);)?

        pub fn layouts() -> Vec<$crate::runtime::cuda::layout::StructLayout> {
            use $crate::runtime::cuda::layout::layout_of;
            vec![
                $(layout_of!($name { $($field),* } $(for $($(Family::$family => $kernel),+),+)?),)*
                $($(layout_of!($foreign { $($foreign_field),* }),)*)?
            ]
        }
    };
}
pub(super) use {cuda_structs, cuda_types, layout_of};

cuda_types!(u32 => "u32", u64 => "u64", i32 => "int", f32 => "float", [u32; 3] => "uint3", [f32; 3] => "float[3]");

/// The CUDA type of the field that a closure reads.
pub fn cuda_type_of<S, T: CudaType>(_field: fn(S) -> T) -> &'static str {
    T::NAME
}

/// What the assertions are written with. NVRTC has neither `<type_traits>` nor `offsetof`. `__INTADDR__` is its
/// built-in for an address that is a constant.
const PRELUDE: &str = r#"#line 1 "assertions from src/runtime/cuda/layout.rs"
template <typename A, typename B> constexpr bool IS_SAME = false;
template <typename A> constexpr bool IS_SAME<A, A> = true;
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
"#;

/// The layouts of the family's parameters, and of every struct within them.
fn used_by(layouts: &[StructLayout], family: Family) -> impl Iterator<Item = &StructLayout> {
    let of_kernels = layouts.iter().filter(|layout| layout.kernels.iter().any(|(own, _)| *own == family));
    let (mut unseen, mut used) = (Vec::from_iter(of_kernels), BTreeSet::new());
    while let Some(outer) = unseen.pop() {
        used.insert(outer.name);
        unseen.extend(layouts.iter().filter(|inner| outer.fields.iter().any(|field| field.cuda_type == inner.name)));
    }
    layouts.iter().filter(move |layout| used.contains(layout.name))
}

/// C++ that compiles only if the family's structs and kernels before it match `layouts`. It adds nothing to the image.
pub fn assertions(layouts: &[StructLayout], family: Family) -> String {
    let mut text = String::from(PRELUDE);
    for StructLayout { name, bytes, fields, kernels } in used_by(layouts, family) {
        let mut assert =
            |condition: String, problem: String| _ = writeln!(text, "static_assert({condition}, \"{problem}\");");
        assert(format!("sizeof({name}) == {bytes}"), format!("{name} has another size in Rust"));
        for FieldLayout { name: field, cuda_type, offset_bytes } in fields {
            let path = format!("{name}::{field}");
            assert(
                format!("OFFSET_OF({name}, {field}) == {offset_bytes}"),
                format!("{path} has another offset in Rust"),
            );
            assert(format!("IS_SAME<decltype({path}), {cuda_type}>"), format!("{path} has another type in Rust"));
        }
        for (_, kernel) in kernels.iter().filter(|(own, _)| *own == family) {
            assert(format!("IS_SAME<decltype({kernel}), void({name})>"), format!("{kernel} must take one {name}"));
        }
        // A structured binding must name every field, so it finds an extra one that hides in the padding.
        let bindings = Vec::from_iter(fields.iter().map(|field| field.name)).join(", ");
        _ = writeln!(text, "__device__ inline void check({name}& s) {{ [[maybe_unused]] auto& [{bindings}] = s; }}");
    }
    text
}
