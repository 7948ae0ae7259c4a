//! Covers the tensors of mapped files with a few page-aligned views.

use std::ops::Range;

use rorqual_ops::Bytes;

/// A view is wired whole, so it spans only small gaps, such as a layer's norms. It leaves out the
/// tables that are read by row, and the tensors that the model does not use.
const LARGEST_GAP: usize = 4 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct View {
    /// Whole pages of its groups' file. The last may reach past the file's end.
    pub bytes: Range<usize>,
    pub groups: Vec<usize>,
}

/// The address of a group's file, and the pages of it that hold the group.
fn pages(group: &[&Bytes], page: usize) -> Option<(usize, Range<usize>)> {
    let file = group.first()?.whole().as_ptr().addr();
    let within = |part: &&Bytes| !part.is_empty() && part.whole().as_ptr().addr() == file;
    // Memory that starts inside a page is the heap's, which Metal may not wrap.
    if !file.is_multiple_of(page) || !group.iter().all(within) {
        return None;
    }
    let starts = group.iter().map(|part| part.as_ptr().addr() - file);
    let ends = starts.clone().zip(group).map(|(at, part)| at + part.len());
    let pages = starts.min()? / page * page..ends.max()?.next_multiple_of(page);
    Some((file, pages))
}

/// Each group lies whole in one view of at most `longest` bytes, or in none if it cannot.
pub fn cover(groups: &[Vec<&Bytes>], page: usize, longest: usize) -> Vec<View> {
    let place = |(index, group): (usize, &Vec<_>)| Some((pages(group, page)?, index));
    let mut placed: Vec<_> = groups.iter().enumerate().filter_map(place).collect();
    placed.retain(|((_, bytes), _)| bytes.len() <= longest);
    placed.sort_by_key(|((file, bytes), _)| (*file, bytes.start));

    let mut views: Vec<(usize, View)> = Vec::new();
    for ((file, bytes), group) in placed {
        match views.last_mut() {
            Some((last, view))
                if *last == file
                    && bytes.start <= view.bytes.end + LARGEST_GAP
                    && bytes.end - view.bytes.start <= longest =>
            {
                view.bytes.end = view.bytes.end.max(bytes.end);
                view.groups.push(group);
            }
            _ => {
                let groups = vec![group];
                views.push((file, View { bytes, groups }));
            }
        }
    }
    views.into_iter().map(|(_, view)| view).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 16 << 10;

    /// Stands for a mapping, or with a `shift` for the heap.
    fn file(length: usize, shift: usize) -> Bytes {
        struct Aligned(Vec<u8>, Range<usize>);
        impl AsRef<[u8]> for Aligned {
            fn as_ref(&self) -> &[u8] {
                &self.0[self.1.clone()]
            }
        }
        let bytes = vec![0; length + 2 * PAGE];
        let start = bytes.as_ptr().align_offset(PAGE) + shift;
        Bytes::new(Aligned(bytes, start..start + length))
    }

    #[test]
    fn every_tensor_lies_whole_in_one_short_view_of_whole_pages() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (file, longest) = (file(400 * PAGE + 5, 0), 30 * PAGE + 7);
        let (mut tensors, mut end) = (Vec::new(), 33);
        while end < file.len() {
            let start = end;
            end = file.len().min(start + rng.usize(1..20 * PAGE));
            tensors.push(file.slice(start..end).unwrap());
        }
        rng.shuffle(&mut tensors);
        let groups: Vec<_> = tensors.iter().map(|tensor| vec![tensor]).collect();
        let views = cover(&groups, PAGE, longest);
        assert!(views.len() < tensors.len());
        let mut covered = 0;
        for View { bytes, groups } in views {
            assert!(bytes.start % PAGE == 0 && bytes.end % PAGE == 0);
            assert!(bytes.len() <= longest && bytes.end <= 401 * PAGE);
            for tensor in groups.into_iter().map(|group| &tensors[group]) {
                let start = tensor.as_ptr().addr() - file.as_ptr().addr();
                assert!(bytes.start <= start && start + tensor.len() <= bytes.end);
                covered += 1;
            }
        }
        assert_eq!(covered, tensors.len());
    }

    #[test]
    fn interleaved_experts_share_a_view_and_an_unused_table_gets_none() {
        let file = file(3 * LARGEST_GAP, 0);
        let part = |start: usize| file.slice(start..start + PAGE).unwrap();
        let [a, b, c, d, far] =
            [1, PAGE + 1, 2 * PAGE + 1, 3 * PAGE + 1, 2 * LARGEST_GAP].map(part);
        let views = cover(&[vec![&far], vec![&c, &a], vec![&b, &d]], PAGE, usize::MAX);
        let found: Vec<_> = views.into_iter().map(|v| (v.bytes, v.groups)).collect();
        let far = 2 * LARGEST_GAP..2 * LARGEST_GAP + PAGE;
        assert_eq!(found, [(0..5 * PAGE, vec![1, 2]), (far, vec![0])]);
    }

    #[test]
    fn what_no_view_can_hold_is_left_to_be_uploaded() {
        let (one, other, heap) = (file(PAGE, 0), file(PAGE, 0), file(PAGE, 16));
        let long = file(2 * PAGE + 1, 0);
        let groups = [vec![], vec![&one, &other], vec![&heap], vec![&long]];
        assert_eq!(cover(&groups, PAGE, 2 * PAGE), []);
    }
}
