//! How a matrix-vector product is dealt out to cubes and planes.

use rorqual_ops::Format;

use super::{Product, takes_bytes};
use crate::Profile;
use crate::bundle::BUNDLE_THREADS;
use crate::packing::{GROUP, Packing};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Tokens in a cube.
    pub tokens: usize,
    /// Outputs in a cube.
    pub outputs: usize,
    /// Teams in a plane. Unlike the rest, this may not depend on the number of tokens.
    pub teams: usize,
    /// Matrix rows that a team works on at once.
    pub rows: usize,
    /// Whether those rows share their addresses.
    pub together: bool,
    /// Pieces of each row that a lane has in flight.
    pub batch: usize,
    /// Products behind each output: gate and up, or a token's experts.
    pub terms: usize,
    pub planes: usize,
    /// Whether weights are loaded before the wait for the input.
    pub early: bool,
}

/// There are `cubes` cubes of `tokens` tokens for each output.
pub fn choose(
    profile: Profile,
    product: &Product,
    [tokens, cubes]: [usize; 2],
    terms: usize,
    slots: usize,
    early: bool,
) -> Tiling {
    let matrix = product.matrix;
    let packing = Packing::of(matrix.format);
    let all_rows = matrix.rows * slots * (1 + usize::from(product.up.is_some()));
    // More rows share each load of the input, but leave fewer planes to fill the device. Floats
    // are four times the size of bytes, and outweigh a quantised matrix.
    let heavy_input = packing.loads == 1 && !takes_bytes(matrix.format, profile);
    let row_pieces = matrix.columns / (GROUP * packing.parts);
    let teams = match slots {
        1 => 1,
        // The floats of these far outweigh the matrix, and two teams share each load of them.
        _ if heavy_input && packing.parts == 4 && product.up.is_some() => 2,
        // The end of each row would leave half of a whole plane idle.
        _ if (1..=profile.plane / 2).contains(&(row_pieces % profile.plane)) => 2,
        _ => 1,
    };
    let pieces = row_pieces.div_ceil(profile.plane / teams);
    // On Vulkan, long rows of bytes go faster with many planes than with many loads in each.
    let thin = (profile.specialised && terms == 1)
        && (packing.parts == 1 && takes_bytes(matrix.format, profile))
        && (matrix.columns >= 4096 && (4096..16384).contains(&all_rows));
    let rows = match all_rows {
        _ if profile.narrow() => 2,
        _ if thin => 1 + usize::from(all_rows >= 8192),
        // A lane's loads of wide weights and of their input are far apart, and so are slow.
        _ if packing.loads > 1 && tokens > 1 && cubes > 4 => 4,
        _ if packing.loads > 1 && tokens > 1 && all_rows < 4096 => 2,
        16384.. if matrix.format == Format::Iq2Xxs && tokens == 1 && !heavy_input => 8,
        8192.. => 4,
        4096.. if packing.parts > 1 || tokens >= 8 || heavy_input => 4,
        4096.. => 2,
        2048.. if early && packing.parts > 1 => 2,
        1024.. if tokens > 1 || heavy_input => 2,
        _ => 1,
    };
    // Loads of 16 bytes that a lane has in flight. The fewer the planes, the more each needs.
    let in_flight = match all_rows {
        _ if profile.narrow() => 1,
        // Floats leave few registers.
        _ if heavy_input => 4,
        _ if thin => 4 * rows,
        ..1024 => 16,
        _ => 8,
    };
    let most = in_flight / (rows * packing.loads * tokens.div_ceil(2));
    // Nothing runs beside the sum of the experts, so it need not fit a bundle.
    let bundled = (profile.bundles() && terms <= 2).then_some(BUNDLE_THREADS / profile.plane);
    let outputs = match product.output.bytes {
        Some(_) => 32,
        // A cube may have to route its token first.
        None if terms == 2 && slots > 1 => 32,
        None if terms > 2 => 2 * rows.max(2),
        None if profile.bundles() => {
            (BUNDLE_THREADS / profile.plane * rows / terms).clamp(4 * rows, 32)
        }
        None => 4 * rows,
    };
    let outputs = outputs.max(teams * rows);
    let tasks = terms * outputs / (teams * rows);
    let bundled = bundled.filter(|&planes| !thin || tasks <= planes);
    let most_planes = if slots > 1 { 8 } else { profile.max_planes() };
    Tiling {
        tokens,
        outputs,
        teams,
        early,
        rows,
        together: product.matrices().all(|it| it.keeps_together(rows)),
        batch: (1..=most)
            .rfind(|&batch| pieces.is_multiple_of(batch))
            .unwrap_or(1),
        terms,
        planes: bundled
            .unwrap_or(tasks.div_ceil(tasks.div_ceil(most_planes.min(profile.max_planes())))),
    }
}
