//! What kernels need to know of a device.

/// The hardware that multiplies small f16 matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixUnit {
    /// None: plain f32 arithmetic stands in.
    Lanes,
    /// Cooperative or simdgroup matrices, `tile` on each side.
    Cooperative { tile: usize },
    /// NVIDIA's `mma` instruction, which unlike cooperative matrices needs no toolkit headers.
    Mma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Profile {
    /// Lanes in a plane (warp, subgroup, simdgroup): a power of two from 8 to 64.
    pub plane: usize,
    /// Threads in a cube: a power of two, 256 or more.
    pub max_threads: usize,
    /// Shared memory in a cube: 32 KiB or more.
    pub shared_bytes: usize,
    pub matrix_unit: MatrixUnit,
    /// Whether dot products of four bytes are native.
    pub integer_dots: bool,
    /// Whether leaves may be written in PTX.
    pub ptx: bool,
    /// Whether a kernel may start while those it depends on still run.
    pub overlap: bool,
    /// Whether weights keep the layout of their file, so that a mapping can be used in place.
    pub as_stored: bool,
    /// The most buffers in a dispatch that serves several launches, or 0 for none.
    pub bundle_buffers: usize,
    /// Whether, with bundles, one cube weighs a row's streams without waiting for the mixer. That
    /// spares two dispatches a layer, and on an H200 takes longer than they do.
    pub collapses_first: bool,
    /// Whether the kernels of a step of one row are compiled for their own integer arguments.
    /// Vulkan's would otherwise start by waiting for those to come from memory.
    pub specialised: bool,
}

/// Of a large card. If a kernel has a few more cubes than they hold, those run on an idle card.
pub(crate) const MULTIPROCESSORS: usize = 132;

impl Profile {
    pub const APPLE: Self = Self {
        plane: 32,
        max_threads: 256,
        shared_bytes: 32 << 10,
        matrix_unit: MatrixUnit::Cooperative { tile: 8 },
        integer_dots: false,
        ptx: false,
        overlap: false,
        as_stored: true,
        bundle_buffers: 30,
        collapses_first: true,
        specialised: false,
    };

    /// For a CUDA device of the given compute capability, such as 90.
    pub fn cuda(capability: u32, shared_bytes: usize) -> Self {
        Self {
            plane: 32,
            max_threads: 1024,
            shared_bytes,
            matrix_unit: match capability {
                80.. => MatrixUnit::Mma,
                _ => MatrixUnit::Lanes,
            },
            integer_dots: true,
            ptx: true,
            overlap: capability >= 90,
            as_stored: false,
            bundle_buffers: 0,
            collapses_first: false,
            specialised: false,
        }
    }

    /// The same device, held to f32 arithmetic.
    pub fn exact(self) -> Self {
        Self {
            matrix_unit: MatrixUnit::Lanes,
            integer_dots: false,
            ..self
        }
    }

    /// Whether planes are so narrow that a lane's share of a tile is large. Kernels then unroll
    /// less, or they would spill registers and take minutes to compile.
    pub(crate) fn narrow(self) -> bool {
        self.plane < 32
    }

    /// The side of the tiles that matrix products are made of.
    pub(crate) fn tile(self) -> usize {
        match self.matrix_unit {
            MatrixUnit::Lanes => 8,
            MatrixUnit::Cooperative { tile } => tile,
            MatrixUnit::Mma => 16,
        }
    }

    /// Whether the operands of tile products are f16, not f32.
    pub fn half_operands(self) -> bool {
        self.matrix_unit != MatrixUnit::Lanes
    }

    pub fn operand_bytes(self) -> usize {
        if self.half_operands() { 2 } else { 4 }
    }

    /// Quads from one row of a shared tile to the next. The 16 spare bytes spread rows over banks.
    pub(crate) fn tile_stride(self, width: usize) -> usize {
        (width + 16 / self.operand_bytes()) / 4
    }

    /// The most planes worth putting in a cube whose threads need many registers.
    pub(crate) fn max_planes(self) -> usize {
        (self.max_threads / self.plane).min(if self.narrow() { 32 } else { 16 })
    }

    /// Threads for a cube that has `tasks` things to do: whole planes, and a power of two.
    pub(crate) fn threads_for(self, tasks: usize) -> usize {
        let most = self.max_threads.min(32 * self.plane);
        tasks.next_power_of_two().clamp(self.plane, most)
    }
}
