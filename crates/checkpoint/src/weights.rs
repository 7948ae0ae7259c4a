//! Tensors by the names that models use, each checked against the shape that the model expects.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use rorqual_ops::{Format, Matrix, Stored, Vector};

use crate::names::{EXPERT, Names, Place};
use crate::tensor::{Kind, Tensor};
use crate::{Checkpoint, Error, Result};

/// Whether small tensors are really read. Matrices never are: they stay views of the files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Values,
    /// Vectors and tables are checked and come back as zeros that take no memory.
    Headers,
}

/// The tensors outside the layers, or those of one layer.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    names: Names,
    reading: Reading,
    layer: Option<usize>,
    taken: &'a RefCell<HashSet<*const Tensor>>,
}

impl Checkpoint {
    /// Lets `build` take its tensors, and then refuses a layer that holds any more, such as
    /// biases: a model that ignored them would be quietly wrong.
    pub fn read<T>(&self, reading: Reading, build: impl FnOnce(Weights) -> Result<T>) -> Result<T> {
        let names = Names::new(self.keys.dialect(), self.family);
        let taken = RefCell::default();
        let built = build(Weights {
            checkpoint: self,
            names,
            reading,
            layer: None,
            taken: &taken,
        })?;
        let taken = taken.into_inner();
        let left = self.tensors.iter().filter_map(|(name, tensor)| {
            let left = !taken.contains(&std::ptr::from_ref(tensor));
            (left && names.matters(name, self.settings.layers)).then_some(name)
        });
        match left.min() {
            None => Ok(built),
            Some(name) => Err(Error::refused(
                &self.path,
                format!(
                    "tensor {name} has no place in a {} model with these settings, so this \
                     variant is not supported",
                    self.family
                ),
            )),
        }
    }
}

impl<'a> Weights<'a> {
    pub fn layer(self, index: usize) -> Self {
        Self {
            layer: Some(index),
            ..self
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensors.contains_key(&self.place(name).name)
    }

    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Arc<Matrix>> {
        self.whole(name, &[rows, columns]).map(Arc::new)
    }

    /// A `[rows, columns]` matrix for each of `count` experts.
    pub fn experts(
        &self,
        name: &str,
        count: usize,
        rows: usize,
        columns: usize,
    ) -> Result<Arc<Matrix>> {
        let place = self.place(name);
        let (format, stack) = if place.name.contains(EXPERT) {
            self.gather_experts(&place.name, count, [rows, columns])?
        } else {
            self.slice_experts(&place, count, [rows, columns])?
        };
        Ok(Arc::new(Matrix {
            name: place.name.replace(EXPERT, "*"),
            format,
            rows,
            columns,
            stack,
        }))
    }

    /// A small tensor in any format, widened to f32.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<Vector> {
        let matrix = self.whole(name, shape)?;
        Ok(self.filled(matrix.rows * matrix.columns, |values| {
            for (row, values) in values.chunks_mut(matrix.columns).enumerate() {
                matrix.decode_row(0, row, values);
            }
        }))
    }

    /// A table of ids, each below `limit`.
    pub fn ids(&self, name: &str, shape: [usize; 2], limit: usize) -> Result<Arc<[u32]>> {
        let name = self.place(name).name;
        let tensor = self.take(&name)?;
        let width = match tensor.kind {
            Kind::I32 => 4,
            Kind::I64 => 8,
            _ => return Err(self.wrong_kind(&name, tensor, "I32 or I64")),
        };
        self.check_shape(&name, tensor, &shape)?;
        let mut in_range = true;
        let table = self.filled(shape[0] * shape[1], |table| {
            for (id, bytes) in table.iter_mut().zip(tensor.stored.values.chunks(width)) {
                let value = bytes
                    .iter()
                    .rfold(0, |high, &low| high << 8 | u64::from(low));
                in_range &= value < limit as u64;
                *id = value as u32;
            }
        });
        if !in_range {
            let problem = format!(
                "tensor {name} holds an id that is not from 0 to {}",
                limit - 1
            );
            return Err(Error::damaged(&self.checkpoint.path, problem));
        }
        Ok(table)
    }

    fn filled<T: bytemuck::Zeroable>(
        &self,
        length: usize,
        fill: impl FnOnce(&mut [T]),
    ) -> Arc<[T]> {
        // SAFETY: all-zero bytes are a valid `T`, which is what `Zeroable` promises.
        let mut values = unsafe { Arc::<[T]>::new_zeroed_slice(length).assume_init() };
        if self.reading == Reading::Values {
            fill(Arc::get_mut(&mut values).expect("a new Arc is not shared"));
        }
        values
    }

    fn place(&self, name: &str) -> Place {
        self.names.place(self.layer, name)
    }

    fn refuse(&self, problem: String) -> Error {
        Error::refused(&self.checkpoint.path, problem)
    }

    fn wrong_kind(&self, name: &str, tensor: &Tensor, wanted: &str) -> Error {
        let kind = tensor.kind.name();
        self.refuse(format!("tensor {name} is {kind}, but must be {wanted}"))
    }

    fn take(&self, name: &str) -> Result<&'a Tensor> {
        let tensor = self.checkpoint.tensors.get(name).ok_or_else(|| {
            self.refuse(format!(
                "tensor {name} is missing. Check that the download is whole and that the \
                 settings belong to these weights"
            ))
        })?;
        self.taken.borrow_mut().insert(tensor);
        Ok(tensor)
    }

    fn check_shape(&self, name: &str, tensor: &Tensor, expected: &[usize]) -> Result<()> {
        // GGUF writers drop axes of length one.
        let counts = |size: &&usize| **size != 1;
        let found = &tensor.shape;
        if found
            .iter()
            .filter(counts)
            .eq(expected.iter().filter(counts))
        {
            return Ok(());
        }
        Err(self.refuse(format!(
            "tensor {name} has shape {found:?}, but the settings call for {expected:?}. Check \
             that they belong to these weights"
        )))
    }

    fn real(&self, name: &str, shape: &[usize]) -> Result<(Format, &'a Stored)> {
        let tensor = self.take(name)?;
        let Kind::Real(format) = tensor.kind else {
            let wanted = "F32, F16, BF16, FP8 with a scale for each 128 x 128 tile, or FP4 with \
                one for each 32 values";
            return Err(self.wrong_kind(name, tensor, wanted));
        };
        self.check_shape(name, tensor, shape)?;
        // Blocks and scales follow the rows, so there even an axis of length one counts.
        let plain = format.block_weights() == 1 && !tensor.has_scales();
        if !plain && tensor.shape.last() != shape.last() {
            return Err(self.wrong_kind(name, tensor, "stored by rows"));
        }
        Ok((format, &tensor.stored))
    }

    /// A tensor as one matrix, whose columns are its last axis.
    fn whole(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let name = self.place(name).name;
        let (format, stored) = self.real(&name, shape)?;
        let (&columns, rows) = shape.split_last().unwrap_or((&1, &[]));
        Ok(Matrix {
            name,
            format,
            rows: rows.iter().product(),
            columns,
            stack: vec![stored.clone()],
        })
    }

    /// Experts that are tensors of their own.
    fn gather_experts(
        &self,
        pattern: &str,
        count: usize,
        shape: [usize; 2],
    ) -> Result<(Format, Vec<Stored>)> {
        let name = |expert: usize| pattern.replace(EXPERT, &expert.to_string());
        let (first, _) = self.real(&name(0), &shape)?;
        let stack = (0..count)
            .map(name)
            .map(|name| match self.real(&name, &shape)? {
                (format, stored) if format == first => Ok(stored.clone()),
                (format, _) => Err(self.refuse(format!(
                    "tensor {name} is {format}, but must be {first} like the first expert's"
                ))),
            });
        Ok((first, stack.collect::<Result<_>>()?))
    }

    /// Experts that lie one after another in a single tensor.
    fn slice_experts(
        &self,
        place: &Place,
        count: usize,
        [rows, columns]: [usize; 2],
    ) -> Result<(Format, Vec<Stored>)> {
        let Place { name, part, parts } = place;
        let (format, stored) = self.real(name, &[count, parts * rows, columns])?;
        let length = rows * format.row_bytes(columns);
        let expert = |expert| {
            let start = (expert * parts + part) * length;
            Some(Stored {
                values: stored.values.slice(start..start + length)?,
                scales: stored.scales.is_empty().then(|| stored.scales.clone())?,
            })
        };
        let stack = (0..count).map(expert).collect::<Option<_>>();
        let problem = || self.refuse(format!("stacked tensor {name} cannot be {format}"));
        Ok((format, stack.ok_or_else(problem)?))
    }
}
