//! Finds Vulkan devices, learns what each can do, and opens one.

use std::ffi::CStr;

use ash::{ext, khr, vk};
use rorqual_kernels::{MatrixUnit, Profile};
use rorqual_ops::{Error, Result};

use super::failed;
use crate::{Adapter, Api};

/// The loader, kept open for as long as its instance lives.
pub struct Instance {
    entry: ash::Entry,
    pub raw: ash::Instance,
}

fn offers(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions
        .iter()
        .any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

fn text<E>(field: Result<&CStr, E>) -> String {
    field.unwrap_or_default().to_string_lossy().into_owned()
}

/// Where to look for Vulkan. macOS has no loader of its own, and MoltenVK works without one.
const LIBRARIES: &[&str] = if cfg!(target_os = "macos") {
    &[
        "libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "libMoltenVK.dylib",
        "/usr/local/lib/libMoltenVK.dylib",
        "/opt/homebrew/lib/libMoltenVK.dylib",
    ]
} else if cfg!(windows) {
    &["vulkan-1.dll"]
} else {
    &["libvulkan.so.1"]
};

impl Instance {
    /// `None` where there is no loader or no driver.
    pub fn new() -> Result<Option<Self>> {
        let open = |library: &&str| Self::from_library(library).transpose();
        LIBRARIES.iter().find_map(open).transpose()
    }

    fn from_library(library: &str) -> Result<Option<Self>> {
        // SAFETY: the system's loader is trusted, and `info` points only to locals.
        unsafe {
            let Ok(entry) = ash::Entry::load_from(library) else {
                return Ok(None);
            };
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
            let mut info = vk::InstanceCreateInfo::default().application_info(&application);
            // The loader hides MoltenVK unless portability drivers are asked for.
            let portability = [khr::portability_enumeration::NAME.as_ptr()];
            let offered = entry
                .enumerate_instance_extension_properties(None)
                .map_err(failed)?;
            if offers(&offered, khr::portability_enumeration::NAME) {
                info = (info.enabled_extension_names(&portability))
                    .flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
            }
            match entry.create_instance(&info, None) {
                Ok(raw) => Ok(Some(Self { entry, raw })),
                Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => Ok(None),
                Err(error) => Err(failed(error)),
            }
        }
    }

    pub fn devices(&self) -> Result<Vec<vk::PhysicalDevice>> {
        // SAFETY: the instance is alive.
        match unsafe { self.raw.enumerate_physical_devices() } {
            // The loader's answer when its drivers find no hardware.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Ok(Vec::new()),
            devices => devices.map_err(failed),
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: whoever made a device from it has destroyed that first.
        unsafe { self.raw.destroy_instance(None) };
    }
}

pub fn adapters() -> Result<Vec<Adapter>> {
    let Some(instance) = Instance::new()? else {
        return Ok(Vec::new());
    };
    let (mut found, mut refusal) = (Vec::new(), None);
    for (index, physical) in instance.devices()?.into_iter().enumerate() {
        match Facts::of(&instance, physical) {
            Ok(facts) => found.push((index, facts)),
            Err(error) => refusal = Some(error),
        }
    }
    found.sort_by_key(|(_, facts)| {
        let discrete = facts.kind == vk::PhysicalDeviceType::DISCRETE_GPU;
        std::cmp::Reverse((
            discrete,
            facts.kind != vk::PhysicalDeviceType::CPU,
            facts.memory,
        ))
    });
    let adapter = |(index, facts): (usize, Facts)| Adapter {
        api: Api::Vulkan,
        index,
        name: facts.name,
        software: facts.kind == vk::PhysicalDeviceType::CPU,
        memory: facts.memory,
    };
    match refusal {
        Some(error) if found.is_empty() => Err(error),
        _ => Ok(found.into_iter().map(adapter).collect()),
    }
}

/// What the host needs to know of a device.
pub struct Facts {
    physical: vk::PhysicalDevice,
    name: String,
    kind: vk::PhysicalDeviceType,
    /// In the largest heap on the device.
    memory: u64,
    extensions: Vec<&'static CStr>,
    /// Whether it has Vulkan 1.3, and not only 1.2.
    recent: bool,
    pub driver: String,
    pub free_bytes: u64,
    pub largest_allocation: usize,
    pub memory_types: vk::PhysicalDeviceMemoryProperties,
    pub queue_family: u32,
    /// Of queues that only copy, and so can do it while kernels run.
    pub copy_family: Option<u32>,
    pub integrated: bool,
    pub tick_nanoseconds: f32,
    /// Whether a pipeline may demand a plane width. On MoltenVK it may not.
    pub pins_plane: bool,
    /// Whether the driver is MoltenVK.
    pub over_metal: bool,
    pub profile: Profile,
}

/// The features that kernels use. Querying overwrites each with whether the device has it.
#[derive(Default)]
struct Features<'a> {
    v11: vk::PhysicalDeviceVulkan11Features<'a>,
    v12: vk::PhysicalDeviceVulkan12Features<'a>,
    v13: vk::PhysicalDeviceVulkan13Features<'a>,
    matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'a>,
}

macro_rules! required_features {
    ($($version:ident.$name:ident),*) => {
        impl Features<'_> {
            fn required() -> Self {
                let mut features = Self::default();
                $(features.$version.$name = vk::TRUE;)*
                features
            }

            fn first_missing(&self) -> Option<&'static str> {
                [$((self.$version.$name, stringify!($name))),*]
                    .into_iter()
                    .find_map(|(present, name)| (present == vk::FALSE).then_some(name))
            }
        }
    };
}

required_features!(
    v11.storage_buffer16_bit_access,
    v12.buffer_device_address,
    v12.vulkan_memory_model,
    v12.vulkan_memory_model_device_scope,
    v12.shader_float16,
    v12.shader_int8,
    v12.storage_buffer8_bit_access
);

impl<'a> Features<'a> {
    fn chain(&'a mut self, recent: bool, matrices: bool) -> vk::PhysicalDeviceFeatures2<'a> {
        let core = vk::PhysicalDeviceFeatures::default().shader_int16(true);
        let mut chain = (vk::PhysicalDeviceFeatures2::default().features(core))
            .push_next(&mut self.v11)
            .push_next(&mut self.v12);
        if recent {
            chain = chain.push_next(&mut self.v13);
        }
        if matrices {
            chain = chain.push_next(&mut self.matrices);
        }
        chain
    }
}

impl Facts {
    pub fn of(instance: &Instance, physical: vk::PhysicalDevice) -> Result<Self> {
        let raw = &instance.raw;
        // SAFETY: `physical` is the instance's, and each chain holds only structures that the
        // device's version or extensions define.
        unsafe {
            let properties = raw.get_physical_device_properties(physical);
            let name = text(properties.device_name_as_c_str());
            let lacks = |what: &str| {
                Error::Unsupported(format!("{name} lacks {what}; a newer driver may have it"))
            };
            if properties.api_version < vk::API_VERSION_1_2 {
                return Err(lacks("Vulkan 1.2"));
            }
            let recent = properties.api_version >= vk::API_VERSION_1_3;
            let offered = raw
                .enumerate_device_extension_properties(physical)
                .map_err(failed)?;
            let mut features = Features::default();
            let mut chain = vk::PhysicalDeviceFeatures2::default()
                .push_next(&mut features.v11)
                .push_next(&mut features.v12);
            raw.get_physical_device_features2(physical, &mut chain);
            if let Some(feature) = features.first_missing() {
                return Err(lacks(&format!("the Vulkan feature {feature}")));
            }

            let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
            let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
            // Before 1.3 these keep values that ask for nothing and limit nothing.
            let mut v13 = vk::PhysicalDeviceVulkan13Properties::default().max_buffer_size(u64::MAX);
            let mut chain = vk::PhysicalDeviceProperties2::default()
                .push_next(&mut v11)
                .push_next(&mut v12);
            if recent {
                chain = chain.push_next(&mut v13);
            }
            raw.get_physical_device_properties2(physical, &mut chain);
            let pins_plane =
                (v13.required_subgroup_size_stages).contains(vk::ShaderStageFlags::COMPUTE);
            // MoltenVK reports a GPU's widest subgroup, but Metal prefers its narrowest.
            let plane = match v13.min_subgroup_size {
                narrowest @ 8.. if !pins_plane => narrowest,
                _ => v11.subgroup_size,
            };
            let limits = properties.limits;
            let max_threads = limits
                .max_compute_work_group_invocations
                .min(limits.max_compute_work_group_size[0]);
            if !(8..=64).contains(&plane)
                || max_threads < 256
                || limits.max_compute_shared_memory_size < 32 << 10
            {
                return Err(lacks(
                    "subgroups of 8 to 64, workgroups of 256 or 32 KB of shared memory",
                ));
            }
            let families = raw.get_physical_device_queue_family_properties(physical);
            let family = families
                .iter()
                .position(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
            let only_copies = |family: &vk::QueueFamilyProperties| {
                let others = vk::QueueFlags::TRANSFER | vk::QueueFlags::SPARSE_BINDING;
                family.queue_flags.contains(vk::QueueFlags::TRANSFER)
                    && others.contains(family.queue_flags)
            };

            let tile = (pins_plane && offers(&offered, khr::cooperative_matrix::NAME))
                .then(|| matrix_tile(instance, physical))
                .flatten();
            let mut extensions = Vec::from_iter(tile.map(|_| khr::cooperative_matrix::NAME));
            extensions.extend(
                offers(&offered, khr::portability_subset::NAME)
                    .then_some(khr::portability_subset::NAME),
            );
            let (memory_types, memory, free_bytes) =
                memory_of(raw, physical, offers(&offered, ext::memory_budget::NAME));
            let over_metal = v12.driver_id == vk::DriverId::MOLTENVK;
            Ok(Self {
                physical,
                kind: properties.device_type,
                memory,
                extensions,
                free_bytes,
                // Drivers have been seen to lose writes past 4 GiB of one buffer.
                largest_allocation: v11
                    .max_memory_allocation_size
                    .min(v13.max_buffer_size)
                    .min(u32::MAX.into()) as usize,
                memory_types,
                queue_family: family.ok_or_else(|| lacks("a compute queue"))? as u32,
                copy_family: families.iter().position(only_copies).map(|it| it as u32),
                integrated: properties.device_type == vk::PhysicalDeviceType::INTEGRATED_GPU,
                tick_nanoseconds: limits.timestamp_period,
                pins_plane,
                over_metal,
                recent,
                driver: format!(
                    "{} {} ({:#x})",
                    text(v12.driver_name_as_c_str()),
                    text(v12.driver_info_as_c_str()),
                    properties.driver_version
                ),
                profile: Profile {
                    plane: plane as usize,
                    max_threads: 1 << max_threads.min(1024).ilog2(),
                    shared_bytes: limits.max_compute_shared_memory_size as usize,
                    matrix_unit: tile
                        .map_or(MatrixUnit::Lanes, |tile| MatrixUnit::Cooperative { tile }),
                    // A software driver takes the path that real cards do, so that it can test it.
                    integer_dots: v13.integer_dot_product4x8_bit_packed_signed_accelerated
                        == vk::TRUE
                        || recent && properties.device_type == vk::PhysicalDeviceType::CPU,
                    ptx: false,
                    overlap: false,
                    as_stored: false,
                    // Each takes an address, as does the info block. Metal, under MoltenVK, has 31.
                    bundle_buffers: (limits.max_push_constants_size as usize / 8 - 1).min(30),
                    collapses_first: over_metal,
                    specialised: !over_metal,
                },
                name,
            })
        }
    }

    /// Those of which a queue is used, the one for kernels first.
    pub fn families(&self) -> Vec<u32> {
        [self.queue_family]
            .into_iter()
            .chain(self.copy_family)
            .collect()
    }

    pub fn create_device(&self, instance: &Instance) -> Result<ash::Device> {
        let mut features = Features::required();
        features.matrices.cooperative_matrix = vk::TRUE;
        // Every Vulkan 1.3 device has these.
        features.v13 = (features.v13.shader_integer_dot_product(true))
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut features = features.chain(self.recent, self.profile.half_operands());
        let extensions: Vec<_> = self.extensions.iter().map(|name| name.as_ptr()).collect();
        let one_of = |family| {
            vk::DeviceQueueCreateInfo::default()
                .queue_family_index(family)
                .queue_priorities(&[1.0])
        };
        let queues = Vec::from_iter(self.families().into_iter().map(one_of));
        let info = (vk::DeviceCreateInfo::default().queue_create_infos(&queues))
            .enabled_extension_names(&extensions)
            .push_next(&mut features);
        // SAFETY: `info` points only to locals, and asks only for what the device has.
        unsafe { instance.raw.create_device(self.physical, &info, None) }.map_err(failed)
    }
}

/// The side of the largest square f16 matrices with f32 sums that a plane can multiply.
///
/// # Safety
/// The device must have the cooperative matrix extension.
unsafe fn matrix_tile(instance: &Instance, physical: vk::PhysicalDevice) -> Option<usize> {
    let extension = khr::cooperative_matrix::Instance::new(&instance.entry, &instance.raw);
    // SAFETY: the caller's promise.
    let shapes =
        unsafe { extension.get_physical_device_cooperative_matrix_properties(physical) }.ok()?;
    let (half, float) = (vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
    [16, 8].into_iter().find(|&tile| {
        shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [tile as u32; 3]
                && [shape.a_type, shape.b_type, shape.c_type, shape.result_type]
                    == [half, half, float, float]
                && shape.scope == vk::ScopeKHR::SUBGROUP
        })
    })
}

/// The memory types, and the size and the free bytes of the largest heap on the device.
///
/// # Safety
/// `has_budget` must say whether the device has the memory budget extension.
unsafe fn memory_of(
    instance: &ash::Instance,
    physical: vk::PhysicalDevice,
    has_budget: bool,
) -> (vk::PhysicalDeviceMemoryProperties, u64, u64) {
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut chain = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        chain = chain.push_next(&mut budget);
    }
    // SAFETY: the caller's promise.
    unsafe { instance.get_physical_device_memory_properties2(physical, &mut chain) };
    let properties = chain.memory_properties;
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, size) = local
        .map(|(index, heap)| (index, heap.size))
        .max_by_key(|&(_, size)| size)
        .unwrap_or_default();
    let free = if has_budget {
        budget.heap_budget[index].saturating_sub(budget.heap_usage[index])
    } else {
        size
    };
    (properties, size, free)
}
