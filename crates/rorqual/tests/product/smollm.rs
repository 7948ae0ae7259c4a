//! A real model, fetched by its hub name.

use rorqual_checkpoint::{Error, hub};

use crate::fixtures::rorqual;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
fn smollm2_answers_sensibly() {
    if let Err(offline @ Error::Download { .. }) = hub::resolve(MODEL) {
        return rorqual_ops::testing::skip(offline);
    }
    let question = "What is the capital of France?";
    let ran = rorqual("run", MODEL, "--device auto --max-tokens 200", question).succeeded();
    assert!(
        ran.out.starts_with("The capital of France is Paris."),
        "{}",
        ran.out
    );
    assert!(
        !ran.log.contains("stopped"),
        "it ends its own reply: {}",
        ran.log
    );
    assert!(!ran.log.contains("llvmpipe"), "{}", ran.log);
}
