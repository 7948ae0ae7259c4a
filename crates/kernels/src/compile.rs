//! From a launch to CUDA C++, MSL or SPIR-V. CubeCL is used as a compiler only, with no client.
//!
//! Every target takes the buffers in order and then an info block, which holds the scalars and
//! has room for buffer lengths that no kernel reads.

pub mod spirv;

use cubecl::ir::{self, features::MmaConfig};
use cubecl::prelude::*;
use cubecl::{VulkanCompilationOptions, WgpuCompilationOptions};
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::{Cuda, Metal};
use cubecl_runtime::compiler::Compiler;
use half::f16;

use crate::numbers::Operand;
use crate::pointers::Language;
use crate::{Launch, MatrixUnit, Profile};

/// The name of every kernel's entry point.
pub const ENTRY: &str = "rorqual";

/// The push constants of a Vulkan kernel: an address for each buffer and one for the info block.
/// Every device has room for 15 buffers.
pub fn push_constant_bytes(profile: Profile) -> usize {
    8 * (most_buffers(profile) + 1)
}

fn most_buffers(profile: Profile) -> usize {
    profile.bundle_buffers.max(15)
}

/// No kernel's info block is longer.
pub const INFO_WORDS: usize = 256;

pub struct Compiled<Code> {
    pub code: Code,
    pub shared_bytes: usize,
}

impl Launch {
    pub fn info_block(&self) -> [u32; INFO_WORDS] {
        let mut block = [0; INFO_WORDS];
        block[..self.scalars.len()].copy_from_slice(&self.scalars);
        block
    }

    /// Source that needs no headers. Its shared memory is dynamic.
    pub fn cuda(&self) -> Result<Compiled<String>, String> {
        let mut options = CompilationOptions::default();
        options.supports_features.dp4a = true;
        options.supports_features.grid_constants = true;
        let compiled = CppCompiler::<Cuda>::default().compile(self.define(Language::Cpp), &options);
        let compiled = compiled.map_err(|error| error.to_string())?;
        let mut code = compiled
            .source
            .replace("#include <cuda_fp16.h>", include_str!("half.cuh"));
        // Told nothing, the compiler saves registers by issuing each load just before its use.
        let cubes = (self.resident_threads / self.threads).max(1);
        let bounds = format!("__launch_bounds__({}", self.threads);
        code = code.replace(&bounds, &format!("{bounds}, {cubes}"));
        if self.profile.overlap {
            // This promises that an input never changes while the kernel runs, which would let
            // the compiler load it before the wait for its producer.
            code = code.replace("__restrict__", "");
        }
        Ok(Compiled {
            code,
            shared_bytes: compiled.shared_memory_size,
        })
    }

    /// Source for version 3.2 of the language.
    pub fn msl(&self) -> Result<Compiled<String>, String> {
        let options = CompilationOptions::default();
        let compiled =
            CppCompiler::<Metal>::default().compile(self.define(Language::Cpp), &options);
        let compiled = compiled.map_err(|error| error.to_string())?;
        // CubeCL gives the info block no index, which leaves it the lowest that no buffer has.
        let mut code = compiled.source;
        if let Some(start) = code.find("constant info_st const* const ") {
            let end = start + code[start..].find([',', ')']).unwrap_or(0);
            code.insert_str(end, &format!(" [[buffer({})]]", self.buffers.len()));
        }
        Ok(Compiled {
            code,
            shared_bytes: compiled.shared_memory_size,
        })
    }

    /// A module whose push constants hold the device addresses of its buffers and info block.
    pub fn spirv(&self) -> Result<Compiled<Vec<u32>>, String> {
        let options = WgpuCompilationOptions {
            vulkan: VulkanCompilationOptions {
                supports_dp4a: self.profile.integer_dots,
                // Only those products need more than Vulkan 1.2.
                max_spirv_version: (1, 5 + u8::from(self.profile.integer_dots)),
                max_vector_size: 4,
                push_constant_size: push_constant_bytes(self.profile),
                ..Default::default()
            },
            ..Default::default()
        };
        let compiled = cubecl_spirv::SpirvCompiler.compile(self.define(Language::Spirv), &options);
        let compiled = compiled.map_err(|error| error.to_string())?;
        // CubeCL moves the addresses to a uniform buffer when they do not fit.
        compiled.immediate_size.ok_or("too many buffers")?;
        Ok(Compiled {
            code: spirv::mend(&compiled.assembled_module),
            shared_bytes: compiled.shared_size,
        })
    }

    fn define(&self, language: Language) -> KernelDefinition {
        let threads = CubeDim::new_1d(self.threads as u32);
        let settings = KernelSettings::new(*threads, ExecutionMode::Unchecked, AddressType::U32);
        let mut builder = KernelBuilder::new(settings.kernel_name(ENTRY));
        builder.device_properties(&device_properties(self.profile));
        builder
            .scope
            .register_type::<Operand>(match self.profile.half_operands() {
                true => f16::cube_type(),
                false => f32::cube_type(),
            });
        language.register(&builder.scope);
        self.trace(&mut builder);
        let definition = builder.build();
        assert!(definition.info.dynamic_meta_offset <= 4 * INFO_WORDS);
        definition
    }
}

fn device_properties(profile: Profile) -> ir::DeviceProperties {
    let hardware = ir::HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: profile.plane as u32,
        plane_size_max: profile.plane as u32,
        max_bindings: most_buffers(profile) as u32,
        max_shared_memory_size: profile.shared_bytes,
        max_cube_count: (u32::MAX, u32::MAX, u32::MAX),
        max_units_per_cube: profile.max_threads as u32,
        max_cube_dim: (profile.max_threads as u32, 1, 1),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: 4,
        cube_mma_reserved_shared_memory: 0,
    };
    let mut properties = ir::DeviceProperties::new(
        Default::default(),
        ir::MemoryDeviceProperties::new(u64::MAX, 256),
        hardware,
        cubecl_common::profile::TimingMethod::System,
        ir::DeviceIdentity {
            fingerprint: "nominal".into(),
            name: "nominal".into(),
            physical: None,
        },
    );
    cubecl_cpp::shared::register_supported_types(&mut properties);
    if let MatrixUnit::Cooperative { tile } = profile.matrix_unit {
        properties.features.matmul.cmma.insert(MmaConfig {
            a_type: f16::cube_type(),
            b_type: f16::cube_type(),
            cd_type: f32::cube_type(),
            m: tile as u32,
            n: tile as u32,
            k: tile as u32,
        });
    }
    properties
}
