//! The kinds of unpacked weights. Products of several tokens are compiled for each of these, and
//! not for each format.

use crate::simd::CodeRange;

pub trait Scheme {
    const CODES: CodeRange;
    /// The neighbouring groups that have one scale: one or two.
    const SHARING: usize;
    /// The minimums that those groups have among them.
    const MINIMUMS: usize;
    const HAS_MINIMUMS: bool = Self::MINIMUMS > 0;
}

pub struct Of<const SIGNED: bool, const BITS: u32, const SHARING: usize, const MINIMUMS: usize>;

impl<const SIGNED: bool, const BITS: u32, const SHARING: usize, const MINIMUMS: usize> Scheme
    for Of<SIGNED, BITS, SHARING, MINIMUMS>
{
    const CODES: CodeRange = CodeRange {
        signed: SIGNED,
        bits: BITS,
    };
    const SHARING: usize = SHARING;
    const MINIMUMS: usize = MINIMUMS;
}

/// Signed codes, with a scale for each group.
pub type Signed<const BITS: u32> = Of<true, BITS, 1, 0>;

/// Signed codes, with a scale for each pair of groups.
pub type SignedPairs<const BITS: u32> = Of<true, BITS, 2, 0>;

/// Unsigned codes, with a scale for each pair and a minimum for each group.
pub type AffineGroups<const BITS: u32> = Of<false, BITS, 2, 2>;

/// Unsigned codes, with a scale and a minimum for each pair.
pub type AffinePairs<const BITS: u32> = Of<false, BITS, 2, 1>;

/// Signed codes, with a scale and a minimum for each pair.
pub type SignedAffinePairs<const BITS: u32> = Of<true, BITS, 2, 1>;
