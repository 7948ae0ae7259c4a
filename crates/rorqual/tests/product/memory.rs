//! The commands, with a `--memory` that is too small for the model.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};

use rorqual_tiny::Tiny;
use serde_json::{Value, json};

use crate::fixtures::{Folder, command, rorqual, vulkan};

/// So short that no smaller chunk would save memory.
const CONTEXT: &str = "--context 32";

fn inspect(folder: &Folder, flags: &str) -> Value {
    let flags = format!("{CONTEXT} {flags} --json");
    let ran = rorqual("inspect", folder.model(), &flags, "").succeeded();
    ran.out.parse::<Value>().unwrap()["fit"].take()
}

/// Flags that leave a device an eighth of the weights short.
fn too_little(folder: &Folder, device: &str) -> String {
    let fit = inspect(folder, &format!("--device {device}"));
    let bytes = |key: &str| fit[key].as_u64().unwrap();
    let memory = bytes("total") - bytes("weights") / 8;
    format!("--device {device} --memory {memory}")
}

#[test]
fn commands_page_by_themselves_and_say_so() {
    let folder = Folder::new(Tiny::Qwen3Moe);
    let memory = too_little(&folder, "cpu");
    assert_eq!(inspect(&folder, &memory)["residence"], "paged");
    let with = |name, flags: &str| {
        rorqual(name, folder.model(), &format!("{CONTEXT} {flags}"), "hello").succeeded()
    };

    let reply = "--raw --max-tokens 20 --seed 1 --temperature 3";
    let (whole, paged) = (
        with("run", reply),
        with("run", &format!("{reply} {memory}")),
    );
    assert_eq!(paged.out, whole.out);
    assert!(paged.log.contains("on disk: all") && !whole.log.contains("on disk"));

    let bench = |flags: &str| -> Value {
        // As many rows as `inspect` counted scratch for.
        let flags = format!("-p 0 -n 1 --rows 16 -r 1 --json {flags}");
        with("bench", &flags).out.parse().unwrap()
    };
    let (whole, paged) = (bench(""), bench(&format!("-d 10 {memory}")));
    assert!(whole["hit_rate"].is_null() && paged["bandwidth_share"].is_null());
    let hit_rate = paged["hit_rate"].as_f64().unwrap();
    assert!(hit_rate > 0.0 && hit_rate < 1.0, "{paged}");
    assert!(paged["bytes_read"].as_u64() > Some(0), "{paged}");

    let report = with("doctor", &format!("--only model {memory}")).out;
    assert!(report.contains("on disk") && report.contains("agree"));
}

#[test]
fn a_drafter_is_used_unless_it_would_push_weights_off_the_device() {
    let folder = Folder::new(Tiny::Pro);
    let memory = inspect(&folder, "")["total"].take();
    let flags = format!("{CONTEXT} --raw --max-tokens 2 --memory {memory}");
    let log = rorqual("run", folder.model(), &flags, "hi").succeeded().log;
    assert!(log.contains("without the model's drafter"), "{log}");
    assert!(!log.contains("on disk"), "{log}");
}

#[test]
fn a_card_takes_what_it_can_of_a_dense_model() {
    if vulkan().is_none() {
        return;
    }
    let folder = Folder::new(Tiny::Llama);
    let flags = too_little(&folder, "vulkan");
    assert_eq!(inspect(&folder, &flags)["residence"], "hosted");
    let flags = format!("{CONTEXT} {flags} -p 0 -n 1 --rows 16 -r 1");
    let ran = rorqual("bench", folder.model(), &flags, "").succeeded();
    assert!(ran.log.contains("on the CPU: "), "{}", ran.log);
}

struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(folder: &Folder, flags: &str) -> Self {
        let mut serve = command("serve", folder.model(), &format!("--port 0 {flags}"), "");
        let mut server = Self {
            process: serve.stderr(Stdio::piped()).spawn().unwrap(),
            address: String::new(),
        };
        let log = BufReader::new(server.process.stderr.as_mut().unwrap());
        let mut lines = log.lines().map(Result::unwrap);
        let address = |line: String| Some(line.strip_prefix("listening on http://")?.into());
        server.address = lines.find_map(address).expect("the server starts");
        server
    }

    /// The status and the body.
    fn ask(&self, call: &str, body: &str) -> (u16, String) {
        let (address, length) = (&self.address, body.len());
        let mut stream = TcpStream::connect(address).unwrap();
        let head = format!("{call} HTTP/1.0\r\nHost: {address}\r\nContent-Length: {length}");
        write!(stream, "{head}\r\n\r\n{body}").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), body.into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
fn a_read_error_fails_its_request_and_the_server_lives() {
    const SHARD: &str = "model-00002-of-00003.safetensors";
    let folder = Folder::new(Tiny::Qwen3Moe);
    let server = Server::start(
        &folder,
        &format!("{CONTEXT} {}", too_little(&folder, "cpu")),
    );
    let request =
        json!({"prompt": "hello", "max_tokens": 12, "temperature": 0, "ignore_eos": true});
    let complete = || server.ask("POST /v1/completions", &request.to_string());
    let text = || {
        let (status, body) = complete();
        assert_eq!(status, 200, "{body}");
        body.parse::<Value>().unwrap()["choices"][0]["text"].take()
    };
    let before = text();

    let path = folder.path(SHARD);
    let bytes = fs::read(&path).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(0).unwrap();
    let (status, body) = complete();
    assert!(status == 500 && body.contains(SHARD), "{status}: {body}");
    assert_eq!(server.ask("GET /health", "").0, 200);

    file.write_all_at(&bytes, 0).unwrap();
    assert!(before.is_string() && text() == before);
    let metrics = server.ask("GET /metrics", "").1;
    for name in ["rorqual_expert_hit_rate", "rorqual_expert_read_bytes_total"] {
        let mut lines = metrics.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
        assert!(value > Some(0.0), "{metrics}");
    }
}
