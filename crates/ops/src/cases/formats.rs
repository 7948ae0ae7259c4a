//! Every format through the operations that decode it.

use super::dense::{Network, Router, embed, experts, feed_forward, project, project_aligned};
use super::script::few;
use super::{DECODE_FAST, EXACT, FAST, Table};
use crate::{Format, STREAMS};

/// One of each kind of decoding. The others take turns at the less common ways to a decoder,
/// because a back end may compile kernels for each case.
const THOROUGH: [Format; 6] = [
    Format::Bf16,
    Format::FP8_128,
    Format::Fp4,
    Format::Q8_0,
    Format::Iq2Xxs,
    Format::Q4K,
];

pub(super) fn add_cases(table: &mut Table) {
    for (index, format) in Format::ALL.into_iter().enumerate() {
        let name = |op| format!("{op}/{format}");
        let (columns, width, hidden) = match format.block_weights() {
            256 => (768, 512, 256),
            128 => (640, 384, 128),
            64 => (576, 320, 64),
            _ => (576, 160, 96),
        };
        let thorough = THOROUGH.contains(&format);
        let (fast, exact) = (FAST[index % 2], EXACT[index / 2 % 2]);
        table.add(&name("embed"), &[fast], few, move |t| {
            embed(t, format, columns, [1, STREAMS][index / 2 % 2]);
        });
        let mut modes = FAST.to_vec();
        modes.extend((thorough || index % 3 == 0).then_some(exact));
        table.add(&name("project"), &modes, few, move |t| {
            project(t, &[(format, 161)], columns, 1);
        });
        // Enough rows for a plane to take several, and the last cube is not full.
        table.add(&name("project/aligned"), &[DECODE_FAST], few, move |t| {
            project_aligned(t, format, 1026, columns);
        });
        let sizes = Network::new(format, format, width, hidden);
        let modes = if thorough { FAST } else { &[fast] };
        table.add(&name("experts"), modes, few, move |t| {
            experts(t, sizes, Router::plain(5, 2));
        });
        if thorough {
            table.add(&name("feed_forward"), &[fast], few, move |t| {
                feed_forward(t, sizes);
            });
        }
    }
}
