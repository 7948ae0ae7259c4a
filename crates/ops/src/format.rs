//! How weights are stored.

/// A storage format. A row of a matrix is a whole number of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// E4M3 values, with an E8M0 scale for each tile of [`FP8_TILE`] rows and columns.
    Fp8,
    /// As [`Format::Fp8`], with f32 scales.
    Fp8F32Scales,
    /// E2M1 values, even columns in the low nibble, with an E8M0 scale for each 32 of a row.
    Fp4,
    Q8_0,
    Mxfp4,
    Iq2Xxs,
    Q2K,
    Q4K,
    Q6K,
}

/// Rows and columns that share a scale in an FP8 matrix. Tiles at the edges may be cut short.
pub const FP8_TILE: usize = 128;

impl Format {
    pub const ALL: [Self; 12] = [
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Fp8,
        Self::Fp8F32Scales,
        Self::Fp4,
        Self::Q8_0,
        Self::Mxfp4,
        Self::Iq2Xxs,
        Self::Q2K,
        Self::Q4K,
        Self::Q6K,
    ];

    const fn facts(self) -> (&'static str, usize, usize) {
        match self {
            Self::F32 => ("F32", 1, 4),
            Self::F16 => ("F16", 1, 2),
            Self::Bf16 => ("BF16", 1, 2),
            Self::Fp8 => ("FP8", 1, 1),
            Self::Fp8F32Scales => ("FP8_F32", 1, 1),
            Self::Fp4 => ("FP4", 32, 16),
            Self::Q8_0 => ("Q8_0", 32, 34),
            Self::Mxfp4 => ("MXFP4", 32, 17),
            Self::Iq2Xxs => ("IQ2_XXS", 256, 66),
            Self::Q2K => ("Q2_K", 256, 84),
            Self::Q4K => ("Q4_K", 256, 144),
            Self::Q6K => ("Q6_K", 256, 210),
        }
    }

    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    pub const fn block_weights(self) -> usize {
        self.facts().1
    }

    pub const fn block_bytes(self) -> usize {
        self.facts().2
    }

    /// Bytes in one row, without scales that are stored apart.
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block_weights() * self.block_bytes()
    }

    /// Bytes of the scales that are stored apart from a matrix: none for most formats.
    pub const fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        let tiles = rows.div_ceil(FP8_TILE) * columns.div_ceil(FP8_TILE);
        match self {
            Self::Fp8 => tiles,
            Self::Fp8F32Scales => tiles * 4,
            Self::Fp4 => rows * (columns / 32),
            _ => 0,
        }
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}
