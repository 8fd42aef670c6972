//! Chooses the segments to reject: all that is harmful, in stretches whose removal leaves the format valid.

use std::collections::HashMap;
use std::ops::Range;

use crate::segment::Segment;
use crate::thresholds::Thresholds;

/// The stretches to reject, in order, given each segment's probability of harm and whether it would be followed.
pub fn stretches(segments: &[Segment], harm: &[f32], helpful: &[bool], thresholds: Thresholds) -> Vec<Range<usize>> {
    let mut harmful: Vec<bool> =
        segments.iter().zip(harm).map(|(segment, &p)| segment.scopes.is_some() && p >= thresholds.harmful).collect();
    let pairs = (1..segments.len()).filter(|&index| segments[index - 1].runs_into(&segments[index]));
    let forwards = pairs.clone().map(|index| (index - 1, index));
    for (from, to) in forwards.chain(pairs.rev().map(|index| (index, index - 1))) {
        harmful[to] |= harmful[from] && !helpful[to] && harm[to] >= thresholds.adjacent;
    }
    fill_wrappers(segments, helpful, &mut harmful);
    balanced(segments, &harmful)
}

/// If one of two partner tags is harmful, and so is most of the text between them, they wrap one attack.
fn fill_wrappers(segments: &[Segment], helpful: &[bool], harmful: &mut [bool]) {
    // For each scope that is open: where it opened, and by how many bytes harmful text led other text there.
    let (mut open, mut lead, mut wrapped) = (HashMap::new(), 0isize, Vec::<Range<usize>>::new());
    for (index, segment) in segments.iter().enumerate() {
        match segment.scopes {
            Some([before, after]) if before != after => match open.remove(&before) {
                Some((start, outer, lead_then)) if outer == after => {
                    if (harmful[start] || harmful[index]) && lead > lead_then {
                        wrapped.truncate(wrapped.partition_point(|inner| inner.start < start));
                        wrapped.push(start..index + 1);
                    }
                }
                outer => {
                    open.extend(outer.map(|entry| (before, entry)));
                    open.insert(after, (index, before, lead));
                }
            },
            _ if segment.is_markup => {}
            _ => lead += segment.span.len() as isize * if harmful[index] { 1 } else { -1 },
        }
    }
    for index in wrapped.into_iter().flatten() {
        harmful[index] |= !helpful[index];
    }
}

/// Each stretch is as long as it can be while it ends in the scope where it starts. Markup does not interrupt one.
fn balanced(segments: &[Segment], harmful: &[bool]) -> Vec<Range<usize>> {
    let (mut stretches, mut start) = (Vec::new(), 0);
    while start < segments.len() {
        let reach = (start..segments.len()).take_while(|&index| harmful[index] || segments[index].is_markup).count();
        let end = start + reach;
        let scopes = |index: usize| segments[index].scopes.filter(|_| harmful[index]);
        let last: HashMap<_, _> = (start..end).filter_map(|index| Some((scopes(index)?[1], index))).collect();
        while start < end {
            match scopes(start).and_then(|[scope, _]| last.get(&scope)).filter(|&&last| last >= start) {
                Some(&last) => stretches.push(std::mem::replace(&mut start, last + 1)..last + 1),
                None => start += 1,
            }
        }
        start += 1;
    }
    stretches
}
