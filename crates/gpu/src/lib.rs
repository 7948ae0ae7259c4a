//! The GPU back end and its CUDA and Vulkan hosts.
