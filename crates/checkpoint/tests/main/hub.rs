//! Downloads from a stand-in hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use rorqual_checkpoint::hub::{self, Hub, Part};
use rorqual_checkpoint::{Checkpoint, Reading, Result};
use rorqual_tiny::{Dialect, Tiny};
use serde_json::json;
use tempfile::{TempDir, tempdir};

const FILES_A_PAGE: usize = 4;
const SHARD: &str = "model-00002-of-00003.safetensors";

/// The repository `an/model`.
#[derive(Default)]
struct Server {
    files: Vec<(String, Vec<u8>)>,
    /// The head of each request, in lower case.
    requests: Vec<String>,
    /// Connections break after this many bytes of a file.
    breaks_after: Option<usize>,
    ignores_ranges: bool,
    claimed_size: Option<u64>,
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(|line| line.ok());
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let target = head[0].split(' ').nth(1).unwrap();
        let head = head.join("\n").to_lowercase();
        let number_after = |text: &str, mark: &str| -> Option<usize> {
            let mut digits = text
                .split_once(mark)?
                .1
                .split(|c: char| !c.is_ascii_digit());
            digits.next()?.parse().ok()
        };
        let path = target.strip_prefix("/an/model/resolve/c0ffee/");
        let path = path.map(|path| percent_encoding::percent_decode_str(path).decode_utf8_lossy());
        let file = self
            .files
            .iter()
            .find(|file| Some(&*file.0) == path.as_deref());
        let (status, body) = if let Some((_, bytes)) = file {
            match number_after(&head, "range: bytes=").filter(|_| !self.ignores_ranges) {
                Some(start) => ("206 Partial".to_owned(), bytes[start..].to_vec()),
                None => ("200 OK".to_owned(), bytes.clone()),
            }
        } else if target.starts_with("/api/models/an/model/revision/") {
            ("200 OK".into(), br#"{"sha": "c0ffee"}"#.into())
        } else if target.starts_with("/api/models/an/model/tree/c0ffee?") {
            self.page(number_after(target, "cursor=").unwrap_or(0))
        } else {
            ("404 Not Found".into(), Vec::new())
        };
        let length = body.len();
        let sent = file.and(self.breaks_after).unwrap_or(length).min(length);
        let top = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}");
        stream
            .write_all(&[top.as_bytes(), b"\r\n\r\n", &body[..sent]].concat())
            .ok();
        self.requests.push(head);
    }

    fn page(&self, first: usize) -> (String, Vec<u8>) {
        let entry = |(path, bytes): &(String, Vec<u8>)| {
            let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
            let git = hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob).as_ref());
            let lfs = (!path.ends_with(".json")).then(|| json!({"oid": sha256(bytes)}));
            let claimed = self.claimed_size.filter(|_| !path.ends_with(".json"));
            json!({"type": "file", "path": path, "oid": git, "lfs": lfs,
                "size": claimed.unwrap_or(bytes.len() as u64)})
        };
        let entries: Vec<_> = self.files[first..]
            .iter()
            .take(FILES_A_PAGE)
            .map(entry)
            .collect();
        let status = match first + FILES_A_PAGE {
            next if next >= self.files.len() => "200 OK".into(),
            next => format!("200 OK\r\nLink: </tree?recursive=true&cursor={next}>; rel=\"next\""),
        };
        (status, json!(entries).to_string().into())
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

struct Setup {
    hub: Hub,
    server: Arc<Mutex<Server>>,
    _cache: TempDir,
}

impl Setup {
    /// Serves the files that `fill` writes.
    fn new(fill: impl FnOnce(&Path)) -> Self {
        let (source, cache) = (tempdir().unwrap(), tempdir().unwrap());
        fill(source.path());
        let files = source.path().read_dir().unwrap().map(|file| file.unwrap());
        let files = files.map(|file| {
            // A plus in a name stands for a folder.
            let name = file.file_name().to_str().unwrap().replace('+', "/");
            (name, fs::read(file.path()).unwrap())
        });
        let server = Arc::new(Mutex::new(Server {
            files: files.collect(),
            ..Server::default()
        }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Hub {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            cache: cache.path().into(),
            token: Some("made-up".into()),
            offline: false,
        };
        let shared = server.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                shared.lock().unwrap().answer(stream.unwrap());
            }
        });
        Self {
            hub,
            server,
            _cache: cache,
        }
    }

    fn of_llama(change: impl FnOnce(&Path)) -> Self {
        Self::new(|folder| {
            Tiny::Llama.write_folder(folder);
            fs::write(folder.join("tokenizer.json"), "{}").unwrap();
            fs::write(folder.join("pytorch_model.bin"), "not needed").unwrap();
            change(folder);
        })
    }

    fn fetch(&self, model: &str) -> Result<PathBuf> {
        self.hub.fetch(model, Part::Whole, &|_, _| {})
    }

    /// The bytes of [`SHARD`], and where a download that was stopped leaves its start.
    fn partial_shard(&self) -> (Vec<u8>, PathBuf) {
        let files = &self.server().files;
        let bytes = &files.iter().find(|file| file.0 == SHARD).unwrap().1;
        let blobs = self.hub.cache.join("models--an--model/blobs");
        fs::create_dir_all(&blobs).unwrap();
        (bytes.clone(), blobs.join(sha256(bytes) + ".incomplete"))
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    fn requests_with(&self, part: &str) -> usize {
        let requests = &self.server().requests;
        requests.iter().filter(|head| head.contains(part)).count()
    }

    #[track_caller]
    fn assert_refused(&self, model: &str, part: &str) {
        let message = self.fetch(model).unwrap_err().to_string();
        assert!(message.contains(part), "no {part:?} in: {message}");
    }

    #[track_caller]
    fn assert_holds_the_shards(&self, folder: &Path) {
        for (name, bytes) in self
            .server()
            .files
            .iter()
            .filter(|file| file.0.contains("-of-"))
        {
            assert!(fs::read(folder.join(name)).unwrap() == *bytes, "{name}");
        }
    }
}

#[test]
fn a_folder_is_fetched_once_with_only_the_files_it_needs() {
    let mut setup = Setup::of_llama(|_| {});
    setup.hub.offline = true;
    setup.assert_refused("an/model", "HF_HUB_OFFLINE");
    assert_eq!(setup.requests_with(""), 0);

    setup.hub.offline = false;
    let folder = setup.fetch("an/model").unwrap();
    assert_eq!(
        folder,
        setup.hub.cache.join("models--an--model/snapshots/c0ffee")
    );
    setup.assert_holds_the_shards(&folder);
    Checkpoint::open(&folder).unwrap().text().unwrap();
    let requests = setup.requests_with("");
    assert_eq!(
        setup.requests_with("authorization: bearer made-up"),
        requests
    );
    assert_eq!(setup.requests_with(".bin"), 0);
    assert_eq!(setup.fetch("an/model").unwrap(), folder);
    assert_eq!(setup.requests_with(""), requests);

    // Only a shard whose blob was deleted is fetched again.
    let shard = folder.join(SHARD);
    fs::remove_file(shard.canonicalize().unwrap()).unwrap();
    setup.assert_holds_the_shards(&setup.fetch("an/model").unwrap());
    assert_eq!(setup.requests_with("-of-00003"), 4);
}

#[test]
fn a_broken_download_resumes_or_starts_over() {
    let setup = Setup::of_llama(|_| {});
    setup.server().breaks_after = Some(100_000);
    setup.assert_holds_the_shards(&setup.fetch("an/model").unwrap());
    assert_eq!(setup.requests_with("range: bytes=100000-"), 3);

    let setup = Setup::of_llama(|_| {});
    setup.server().ignores_ranges = true;
    setup.server().breaks_after = Some(100_000);
    setup.assert_refused("an/model", "Run it again to resume");
    setup.server().breaks_after = None;
    setup.assert_holds_the_shards(&setup.fetch("an/model").unwrap());
}

#[test]
fn a_stopped_download_resumes_unless_its_start_is_wrong() {
    for damaged in [false, true] {
        let setup = Setup::of_llama(|_| {});
        let (mut bytes, partial) = setup.partial_shard();
        bytes[5000] ^= u8::from(damaged);
        fs::write(partial, &bytes[..7777]).unwrap();
        if damaged {
            setup.assert_refused("an/model", "arrived damaged");
        }
        let last = std::cell::Cell::new((0, 1));
        let progress = |done, total| last.set((done, total));
        let folder = setup.hub.fetch("an/model", Part::Whole, &progress);
        setup.assert_holds_the_shards(&folder.unwrap());
        assert_eq!(setup.requests_with("range: bytes=7777-"), 1);
        assert_eq!(last.get().0, last.get().1);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_disk_that_fills_is_named_with_the_remedy() {
    let setup = Setup::of_llama(|_| {});
    let (_, partial) = setup.partial_shard();
    std::os::unix::fs::symlink("/dev/full", &partial).unwrap();
    setup.assert_refused("an/model", "is full. Make room");
    fs::remove_file(partial).unwrap();
    setup.assert_holds_the_shards(&setup.fetch("an/model").unwrap());
}

#[test]
fn a_damaged_file_in_the_cache_is_mended_by_deleting_it_or_its_link() {
    let setup = Setup::of_llama(|_| {});
    let folder = setup.fetch("an/model").unwrap();
    let link = folder.join(SHARD);
    let blob = link.canonicalize().unwrap();
    for deleted in [&blob, &link] {
        fs::write(&blob, &fs::read(&blob).unwrap()[..7777]).unwrap();
        let message = Checkpoint::open(&folder).unwrap_err().to_string();
        let remedy = format!("Delete {}", blob.display());
        assert!(message.contains(&remedy), "{message}");
        fs::remove_file(deleted).unwrap();
        setup.assert_holds_the_shards(&setup.fetch("an/model").unwrap());
    }
}

#[test]
fn a_chat_template_that_the_cache_lacks_is_fetched_at_the_cached_commit() {
    const TEMPLATE: &str = "chat_template.jinja";
    let mut setup = Setup::of_llama(|folder| fs::write(folder.join(TEMPLATE), "Hi").unwrap());
    let template = setup.fetch("an/model").unwrap().join(TEMPLATE);
    fs::remove_file(&template).unwrap();
    for offline in [true, false] {
        setup.hub.offline = offline;
        setup.fetch("an/model").unwrap();
        assert_eq!(template.exists(), !offline);
    }
    assert_eq!(setup.requests_with("revision/main"), 1);
}

#[test]
fn a_tokenizer_comes_without_the_weights() {
    let setup = Setup::of_llama(|_| {});
    for _ in 0..2 {
        let folder = setup.hub.fetch("an/model", Part::Tokenizer, &|_, _| {});
        assert!(folder.unwrap().join("tokenizer.json").exists());
        assert_eq!(setup.requests_with("/resolve/"), 1);
    }
    assert_eq!(setup.requests_with("revision"), 1);
    setup.assert_holds_the_shards(&setup.fetch("an/model").unwrap());
}

#[test]
fn refusals_come_before_the_weights() {
    let other = |folder: &Path| fs::write(folder.join("config.json"), r#"{"model_type": "bert"}"#);
    let setup = Setup::of_llama(|folder| other(folder).unwrap());
    setup.assert_refused("an/model", "\"bert\" is not supported");
    setup.assert_refused("an/other", "answered 404");
    setup.assert_refused("an/model:Q8_0", "no GGUF");
    assert_eq!(setup.requests_with("safetensors"), 0);

    let setup = Setup::of_llama(|_| {});
    setup.server().claimed_size = Some(1 << 60);
    setup.assert_refused("an/model", "set HF_HOME");
    assert_eq!(setup.requests_with("-of-"), 0);
}

#[test]
fn a_tag_fetches_every_shard_of_its_gguf_and_no_other() {
    let setup = Setup::new(|folder| {
        let mut gguf = Tiny::Llama.gguf();
        gguf.write_split(&folder.join("BF16+m-BF16"), 3);
        gguf.tensor("blk.0.attn_q.weight").type_code = 34;
        gguf.write(&folder.join("m-Q5_K_M.gguf"));
    });
    setup.assert_refused("an/model", "BF16/m-BF16, m-Q5_K_M");
    setup.assert_refused("an/model:Q5_K_M", "blk.0.attn_q.weight has type 34");
    let blobs = setup.hub.cache.join("models--an--model/blobs");
    assert_eq!(blobs.read_dir().unwrap().count(), 0);

    let first = setup.fetch("an/model:bf16").unwrap();
    assert!(first.ends_with("c0ffee/BF16/m-BF16-00001-of-00003.gguf"));
    Checkpoint::open(&first).unwrap();
    let requests = setup.requests_with("");
    assert_eq!(setup.fetch("an/model:BF16").unwrap(), first);
    assert_eq!(setup.requests_with(""), requests);
}

#[test]
fn a_files_name_may_hold_what_an_address_may_not() {
    const NAME: &str = "鲸 100% #1?.gguf";
    let setup = Setup::new(|folder| Tiny::Llama.gguf().write(&folder.join(NAME)));
    assert!(setup.fetch("an/model").unwrap().ends_with(NAME));
}

#[test]
fn a_token_that_no_header_can_hold_is_named_but_not_shown() {
    let mut setup = Setup::of_llama(|_| {});
    setup.hub.token = Some("secret\nline".into());
    let message = setup.fetch("an/model").unwrap_err().to_string();
    assert!(
        message.contains("HF_TOKEN") && !message.contains("secret"),
        "{message}"
    );
}

#[test]
fn a_ggufs_drafter_comes_with_it_and_is_never_taken_for_it() {
    let setup = Setup::new(|folder| {
        Tiny::Flash.write_as(Dialect::LlamaCpp, folder);
        fs::rename(
            folder.join("dspark-tiny.gguf"),
            folder.join("dspark+tiny-Q8_0.gguf"),
        )
        .unwrap();
        // The likelier name, on a file of a kind that cannot be used.
        let mut other = Tiny::Llama.gguf();
        other.set("general.architecture", "eagle3");
        other.write(&folder.join("tiny-drafter.gguf"));
    });
    let model = setup.fetch("an/model").unwrap();
    assert!(model.ends_with("tiny.gguf"));
    let drafter = Checkpoint::open(&model).unwrap().drafter(None).unwrap();
    assert!(drafter.unwrap().path().ends_with("dspark/tiny-Q8_0.gguf"));
    assert!(!model.with_file_name("tiny-drafter.gguf").exists());
    assert_eq!(setup.fetch("an/model").unwrap(), model);
}

#[test]
fn a_folder_comes_with_its_drafter_and_with_engrams_files() {
    let setup = Setup::new(|folder| {
        Tiny::V41.write_as(Dialect::Omlx, folder);
        let shard = "model-00048-of-00048.safetensors";
        let moved = folder.join(format!("engram+{shard}"));
        fs::rename(folder.join("engram").join(shard), moved).unwrap();
        fs::remove_dir(folder.join("engram")).unwrap();
    });
    let folder = setup.fetch("an/model").unwrap();
    setup.assert_holds_the_shards(&folder);
    crate::take(&folder, Reading::Values, |weights| weights.engram()).unwrap();
    let drafter = Checkpoint::open(&folder).unwrap().drafter(None);
    assert!(drafter.unwrap().is_some());
}

#[test]
fn a_path_stays_as_it_is() {
    for path in ["tests/main", "./absent/model", "absent/model.gguf"] {
        assert_eq!(hub::resolve(path).unwrap(), Path::new(path));
    }
}
