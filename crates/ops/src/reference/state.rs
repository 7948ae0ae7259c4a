//! The caches, as f32 rows that have already been rounded.

use std::collections::HashMap;
use std::sync::Arc;

use crate::scalar::inverse_rms;
use crate::{Cache, CacheFormat, Capacity, Plan, Span};

pub(super) struct State {
    pub capacity: Capacity,
    nudge: f32,
    stores: Vec<Store>,
}

/// Only the rows that were written take memory. The others read as NaN.
struct Store {
    cache: Arc<Cache>,
    rows: HashMap<usize, Vec<f32>>,
    unwritten: Vec<f32>,
}

impl State {
    pub fn new(plan: &Plan, capacity: Capacity, nudge: f32) -> Self {
        let store = |cache: &Arc<Cache>| Store {
            cache: cache.clone(),
            rows: HashMap::new(),
            unwritten: vec![f32::NAN; cache.width],
        };
        Self {
            capacity,
            nudge,
            stores: plan.caches().into_iter().map(store).collect(),
        }
    }

    fn find(&self, cache: &Arc<Cache>) -> Option<usize> {
        let mut stores = self.stores.iter();
        stores.position(|store| Arc::ptr_eq(&store.cache, cache))
    }

    fn index(&self, cache: &Arc<Cache>) -> usize {
        self.find(cache).expect("a prepared plan's caches are held")
    }

    pub fn holds(&self, plan: &Plan) -> bool {
        plan.caches().iter().all(|cache| self.find(cache).is_some())
    }

    pub fn round(&self, format: CacheFormat, row: &mut [f32]) {
        if self.nudge != 0.0 && format != CacheFormat::F32 {
            let shift = self.nudge / inverse_rms(row, 0.0);
            row.iter_mut().for_each(|v| *v += shift * v.signum());
        }
        format.round(row);
    }

    pub fn store(&mut self, cache: &Arc<Cache>, span: &Span, index: usize, mut row: Vec<f32>) {
        self.round(cache.format, &mut row);
        let (store, place) = (self.index(cache), cache.locate(span, index));
        self.stores[store].rows.insert(place, row);
    }

    pub fn gather(
        &self,
        cache: &Arc<Cache>,
        span: &Span,
        indices: impl IntoIterator<Item = usize>,
    ) -> Vec<&[f32]> {
        let store = &self.stores[self.index(cache)];
        let row = |index| store.rows.get(&cache.locate(span, index));
        let rows = indices.into_iter().map(row);
        rows.map(|row| &row.unwrap_or(&store.unwritten)[..])
            .collect()
    }
}
