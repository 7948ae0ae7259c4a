//! What each command prints.

use rorqual_tiny::Tiny;
use serde_json::{Value, json};

use crate::fixtures::{Folder, Ran, command, rorqual, text_of};

fn check_logits(tiny: Tiny, device: &str) {
    let (folder, tokens) = (Folder::new(tiny), tiny.tokens());
    let ids = folder.write("ids.json", format!("\u{feff}{tokens:?}\r\n"));
    let out = folder.path("out.npy");
    let files = format!("--tokens {ids} --out {out} --chunks 121,9,151,1");
    let flags = format!("{files} --precision exact --device {device}");
    rorqual("logits", folder.model(), &flags, "").succeeded();

    let file = std::fs::read(out).unwrap();
    let (header, values) = file.split_at(128);
    let shape = format!("'shape': (300, {})", tiny.config()["vocab_size"]);
    assert!(header.starts_with(b"\x93NUMPY\x01\x00\x76\x00") && header.ends_with(b"\n"));
    assert!(String::from_utf8_lossy(header).contains(&shape));
    tiny.assert_matches(&bytemuck::pod_collect_to_vec(values));
}

#[test]
fn logits_match_transformers_on_the_cpu() {
    check_logits(Tiny::Flash, "cpu");
}

#[test]
fn logits_match_transformers_on_vulkan() {
    match rorqual_gpu::adapters(rorqual_gpu::Api::Vulkan) {
        Ok(adapters) if !adapters.is_empty() => check_logits(Tiny::Granite, "vulkan"),
        _ => rorqual_ops::testing::skip("there is no Vulkan device"),
    }
}

#[test]
fn perplexity_is_that_of_transformers_logits() {
    let (folder, tokens) = (Folder::new(Tiny::Flash), Tiny::Flash.tokens());
    let logits = Tiny::Flash.logits();
    let surprise = |(row, &next): (&[f32], &u32)| {
        row.iter().map(|x| x.exp()).sum::<f32>().ln() - row[next as usize]
    };
    let total: f32 = logits.chunks(96).zip(&tokens[1..]).map(surprise).sum();
    let expected = (total / 299.0).exp();

    let saved_on_windows = format!("\u{feff}{}", text_of(&tokens).replace('\n', "\r\n"));
    let file = folder.write("text.txt", saved_on_windows);
    let flags = format!("{file} --precision exact");
    let ran = rorqual("perplexity", folder.model(), &flags, "").succeeded();
    let found: f32 = ran.out.trim().parse().unwrap();
    assert!((found / expected - 1.0).abs() < 1e-3, "{found}, {expected}");

    let windows = rorqual(
        "perplexity",
        folder.model(),
        &format!("{flags} --context 70"),
        "",
    );
    assert!(windows.succeeded().log.contains("scored 299 tokens"));
}

#[test]
fn bench_reports_every_combination() {
    let folder = Folder::new(Tiny::Flash);
    let model = folder.write("flash.gguf", Tiny::Flash.gguf().to_bytes());
    let flags = "-p 0,20 -n 3 -d 254,0 -r 2 --sequences 1,3 --rows 1,6 --json --profile";
    let ran = rorqual("bench", &model, flags, "").succeeded();
    let records = ran.out.lines().map(|line| line.parse().unwrap());
    let records: Vec<Value> = records.collect();

    let mut expected = Vec::new();
    for depth in [254, 0] {
        expected.push(json!(["pp", 20, depth, 1, 1]));
        let shapes = [(1, 1), (1, 6), (3, 1), (3, 6)];
        expected.extend(shapes.map(|(sequences, rows)| json!(["tg", 3, depth, sequences, rows])));
    }
    let keys = ["test", "tokens", "depth", "sequences", "rows"];
    let found = records.iter().map(|r| json!(keys.map(|key| &r[key])));
    assert_eq!(found.collect::<Vec<_>>(), expected);
    for record in &records {
        let positive = |key: &str| record[key].as_f64() > Some(0.0);
        assert!(positive("tokens_per_second") && record["stddev"].is_f64());
        assert!(record["device"].as_str().unwrap().starts_with("cpu"));
        assert_eq!(positive("bytes_per_step"), record["test"] == "tg");
        assert_eq!(positive("bandwidth_share"), record["test"] == "tg");
    }
    assert_eq!(ran.log.matches("GB/s").count(), records.len());
    assert_eq!(ran.log.matches("loaded").count(), 1);

    let table = rorqual("bench", &model, "-p 8 -n 2 -r 1 --top-p 0.9", "").succeeded();
    let tests = table
        .out
        .lines()
        .map(|line| line.split(' ').next().unwrap());
    assert_eq!(tests.collect::<Vec<_>>(), ["test", "pp8", "tg2"]);
}

#[test]
fn inspect_counts_tensors_whether_or_not_they_fit() {
    let (folder, tensors) = (Folder::new(Tiny::Flash), Tiny::Flash.tensors());
    let bytes: usize = tensors.iter().map(|tensor| tensor.data.len()).sum();
    for (memory, fits, words) in [("1G", true, "yes, on cpu"), ("100K", false, "does not fit")] {
        let inspect = |flags| {
            rorqual("inspect", folder.model(), flags, "")
                .succeeded()
                .out
        };
        let flags = format!("--memory {memory} --json");
        let report: Value = inspect(&flags).parse().unwrap();
        assert_eq!(report["architecture"], "deepseek_v4");
        assert_eq!(report["tensors"], tensors.len());
        assert_eq!(report["bytes"], bytes);
        assert_eq!(report["fits"], fits);
        assert!(inspect(flags.trim_end_matches("--json")).contains(words));
    }
}

#[test]
fn tokenize_prints_ids_and_no_bos() {
    let folder = Folder::new(Tiny::Flash);
    let tokenize = |text| {
        rorqual("tokenize", folder.model(), "", text)
            .succeeded()
            .out
    };
    assert_eq!(tokenize("ab<think>\n"), "[6,7,4,33]\n");
    assert_eq!(tokenize(""), "[]\n");
}

#[test]
fn run_repeats_with_a_seed_however_the_prompt_arrives() {
    let folder = Folder::new(Tiny::Flash);
    let run = |flags: &str, input| {
        let flags = format!("--no-think --max-tokens 20 {flags}");
        rorqual("run", folder.model(), &flags, input).succeeded()
    };
    let first = run("--seed 1 hello", "");
    assert!(first.log.contains("reply 20 tokens"), "{}", first.log);
    assert_eq!(run("--seed 1", "\u{feff}hello\r\n").out, first.out);
    assert_ne!(run("--seed 2 hello", "").out, first.out);
}

#[test]
fn run_finds_the_drafter_and_replies_as_it_would_without() {
    for (tiny, name) in [(Tiny::Flash, "with DSpark"), (Tiny::Pro, "with MTP")] {
        let folder = Folder::new(tiny);
        let run = |flags: &str| {
            let flags = format!("--raw --max-tokens 40 --seed 1 --temperature 3 {flags}");
            rorqual("run", folder.model(), &flags, "hello")
        };
        let (drafted, plain) = (run("").succeeded(), run("--draft off").succeeded());
        assert_eq!(drafted.out, plain.out);
        assert!(drafted.log.contains(name) && !plain.log.contains(name));
        assert!(plain.log.contains("1.00 tokens a round"), "{}", plain.log);
        assert_ne!(run("--frequency-penalty 5").succeeded().out, plain.out);
        run("--drafter absent.gguf").refused(&["absent.gguf"]);
    }
}

#[test]
fn unfinished_reasoning_is_not_the_answer() {
    let folder = Folder::new(Tiny::Flash);
    let flags = "--max-tokens 3 --temperature 0";
    let ran = rorqual("run", folder.model(), flags, "hello").succeeded();
    assert_eq!(ran.out, "");
    assert!(ran.log.contains("[thinking]"), "{}", ran.log);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let folder = Folder::new(Tiny::Flash);
    for (name, flags) in [
        ("run", "--raw"),
        ("bench", "-p 4 -n 0"),
        ("tokenize", ""),
        ("inspect", ""),
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        let mut command = command(name, folder.model(), flags, "hello");
        let ran = Ran::from(command.stdout(writer).output().unwrap()).succeeded();
        assert!(!ran.log.contains("error"), "{}", ran.log);
    }
}
