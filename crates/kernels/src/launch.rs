//! Ties a kernel's arguments on the host to its parameters on the device.

use std::hash::{DefaultHasher, Hash, Hasher};

use cubecl::ir::{ContextExt, ExpandValue};
use cubecl::prelude::*;

use crate::Profile;

/// A position in one of the back end's blocks of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub block: usize,
    pub offset: usize,
}

impl Place {
    pub fn advanced(self, bytes: usize) -> Self {
        Self {
            offset: self.offset + bytes,
            ..self
        }
    }
}

/// A buffer argument. An absent one is no parameter at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Absent,
    Read(Place),
    Write(Place),
}

impl Binding {
    pub fn read(place: Option<Place>) -> Self {
        place.map_or(Self::Absent, Self::Read)
    }

    pub fn write(place: Option<Place>) -> Self {
        place.map_or(Self::Absent, Self::Write)
    }

    pub fn place(self) -> Option<Place> {
        match self {
            Self::Absent => None,
            Self::Read(place) | Self::Write(place) => Some(place),
        }
    }

    pub(crate) fn bound(self) -> bool {
        self != Self::Absent
    }
}

/// One run of a kernel.
pub struct Launch {
    /// What the kernel does, for profiles and messages.
    pub name: String,
    /// Equal for launches of the same machine code.
    pub variant: u64,
    pub profile: Profile,
    pub threads: usize,
    /// Threads that should fit on one multiprocessor, which limits the registers of each.
    pub(crate) resident_threads: usize,
    /// What a movable kernel keeps in shared memory, beyond a few sums.
    pub(crate) shared_bytes: usize,
    pub cubes: [usize; 3],
    /// In the order of the parameters. None is absent.
    pub buffers: Vec<Binding>,
    pub scalars: Vec<u32>,
    /// Bytes of weights that a run reads.
    pub weight_bytes: u64,
    /// The operations that it does part of, as indices into their plan.
    pub served: Vec<usize>,
    /// Two launches that both say so write different parts of any block that both write.
    pub writes_apart: bool,
    /// Whether the kernel knows its cube only as a [`Cube`], so that it can join a bundle.
    pub(crate) movable: bool,
    /// Declares the parameters.
    pub(crate) declare: Box<dyn Fn(&mut KernelBuilder) -> Body + Send + Sync>,
}

type Body = Box<dyn FnOnce(&Scope, &CubeExpand)>;

/// Which of its launch's cubes a thread is in.
#[derive(CubeType)]
pub struct Cube {
    pub x: usize,
    pub y: usize,
}

#[cube]
fn own_cube() -> Cube {
    Cube {
        x: CUBE_POS_X as usize,
        y: CUBE_POS_Y as usize,
    }
}

impl Launch {
    pub(crate) fn new<K: Bind + 'static>(
        name: impl Into<String>,
        profile: Profile,
        threads: usize,
        cubes: [usize; 3],
        arguments: K::Host,
        body: fn(&Scope, &mut K::ExpandType),
    ) -> Self {
        let body = move |scope: &Scope, k: &mut K::ExpandType, _: &CubeExpand| body(scope, k);
        Self {
            cubes,
            movable: false,
            ..Self::movable::<K>(name, profile, threads, [1; 2], arguments, body)
        }
    }

    pub(crate) fn movable<K: Bind + 'static>(
        name: impl Into<String>,
        profile: Profile,
        threads: usize,
        [across, down]: [usize; 2],
        arguments: K::Host,
        body: impl Fn(&Scope, &mut K::ExpandType, &CubeExpand) + Copy + Send + Sync + 'static,
    ) -> Self {
        let mut bound = Arguments::default();
        K::bind(&arguments, &mut bound);
        let identity = (env!("KERNEL_SOURCES"), std::any::type_name::<K>());
        (identity, profile, threads).hash(&mut bound.variant);
        if profile.specialised {
            bound.integers.hash(&mut bound.variant);
        }
        Self {
            name: name.into(),
            variant: bound.variant.finish(),
            profile,
            threads,
            resident_threads: 512,
            shared_bytes: 0,
            cubes: [across, down, 1],
            buffers: bound.buffers,
            scalars: bound.scalars,
            weight_bytes: 0,
            served: Vec::new(),
            writes_apart: false,
            movable: true,
            declare: Box::new(move |builder| {
                let mut parameters = K::declare(&arguments, builder);
                Box::new(move |scope, cube| body(scope, &mut parameters, cube))
            }),
        }
    }

    pub(crate) fn trace(&self, builder: &mut KernelBuilder) {
        builder.scope.ctx_mut().set_aux_ty(self.profile);
        let body = (self.declare)(builder);
        body(&builder.scope, &own_cube::expand(&builder.scope));
    }

    pub(crate) fn with_resident_threads(self, resident_threads: usize) -> Self {
        let mut variant = DefaultHasher::new();
        (self.variant, resident_threads).hash(&mut variant);
        Self {
            variant: variant.finish(),
            resident_threads,
            ..self
        }
    }

    pub(crate) fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }

    pub(crate) fn reading_weights(self, bytes: usize) -> Self {
        Self {
            weight_bytes: bytes as u64,
            ..self
        }
    }
}

#[derive(Default)]
pub struct Arguments {
    pub(crate) variant: DefaultHasher,
    buffers: Vec<Binding>,
    scalars: Vec<u32>,
    /// Those of the scalars that are not floats.
    integers: Vec<usize>,
}

/// A parameter type. `bind` and `declare` visit its parts in the same order.
pub trait Bind: CubeType {
    type Host: Send + Sync + 'static;

    fn bind(host: &Self::Host, arguments: &mut Arguments);

    fn declare(host: &Self::Host, builder: &mut KernelBuilder) -> Self::ExpandType;
}

impl<T: CubePrimitive> Bind for Box<[T]> {
    type Host = Binding;

    fn bind(host: &Binding, arguments: &mut Arguments) {
        host.bound().hash(&mut arguments.variant);
        arguments.buffers.extend(host.bound().then_some(host));
    }

    fn declare(host: &Binding, builder: &mut KernelBuilder) -> Self::ExpandType {
        if host.bound() {
            Self::expand(&BufferCompilationArg { inplace: None }, builder)
        } else {
            0u32.into_expand(&builder.scope).expand.into()
        }
    }
}

// All scalars travel as u32, so that they lie in the order given on every back end.
impl Bind for usize {
    type Host = usize;

    fn bind(host: &usize, arguments: &mut Arguments) {
        arguments.scalars.push(*host as u32);
        arguments.integers.push(*host);
    }

    fn declare(host: &usize, builder: &mut KernelBuilder) -> Self::ExpandType {
        let word = <u32 as LaunchArg>::expand(&(), builder);
        let specialised = builder.scope.ctx().aux_ty::<Profile>().specialised;
        match specialised {
            true => (*host).into_expand(&builder.scope),
            false => usize::__expand_cast_from(&builder.scope, word),
        }
    }
}

impl Bind for f32 {
    type Host = f32;

    fn bind(host: &f32, arguments: &mut Arguments) {
        arguments.scalars.push(host.to_bits());
    }

    fn declare(_: &f32, builder: &mut KernelBuilder) -> Self::ExpandType {
        let word = <u32 as LaunchArg>::expand(&(), builder);
        f32::__expand_reinterpret(&builder.scope, word)
    }
}

/// Asks, at compile time, whether a buffer was given.
pub trait Bound {
    fn bound(&self) -> bool;
}

impl<T> Bound for Box<[T]> {
    fn bound(&self) -> bool {
        cubecl::unexpanded!()
    }
}

impl<T: CubePrimitive> Bound for NativeExpand<Box<[T]>> {
    fn bound(&self) -> bool {
        !matches!(self.expand, ExpandValue::Constant { .. })
    }
}

/// Defines a struct of kernel parameters and its twin of host arguments. The fields after
/// `const` are known at compile time, and each value of them is another variant of the kernel.
macro_rules! arguments {
    (
        $(#[$doc:meta])*
        $vis:vis struct $device:ident from $host:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
        } const {
            $($(#[$constant_doc:meta])* $constant:ident: $constant_type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(CubeType)]
        $vis struct $device {
            $($(#[$field_doc])* pub $field: $type,)*
            $(#[cube(comptime)] pub $constant: $constant_type,)*
        }

        $(#[$doc])*
        #[derive(Clone, Copy)]
        $vis struct $host {
            $($(#[$field_doc])* pub $field: <$type as $crate::launch::Bind>::Host,)*
            $($(#[$constant_doc])* pub $constant: $constant_type,)*
        }

        impl $crate::launch::Bind for $device {
            type Host = $host;

            fn bind(host: &$host, arguments: &mut $crate::launch::Arguments) {
                $(<$type as $crate::launch::Bind>::bind(&host.$field, arguments);)*
                $(std::hash::Hash::hash(&host.$constant, &mut arguments.variant);)*
            }

            fn declare(host: &$host, builder: &mut KernelBuilder) -> Self::ExpandType {
                type Expanded = <$device as CubeType>::ExpandType;
                Expanded {
                    $($field: <$type as $crate::launch::Bind>::declare(&host.$field, builder),)*
                    $($constant: host.$constant,)*
                }
            }
        }
    };
}

pub(crate) use arguments;
