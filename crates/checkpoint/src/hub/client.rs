//! The requests that a download makes.
//!
//! Files are listed first, with their sizes and hashes. So disk space can be checked before any
//! is fetched, and a mirror need not send an ETag with a ranged reply.

use std::io::Read;
use std::path::{Component, Path};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use super::Hub;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A mirror may fetch much of a file before it sends the first byte.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_LISTING_PAGES: usize = 100;

/// What a file's path may not hold as it is in an address.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_');

type Result<T> = std::result::Result<T, String>;
type Request = ureq::RequestBuilder<ureq::typestate::WithoutBody>;
type Response = ureq::http::Response<ureq::Body>;

pub struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// The hash that names the file's blob in the cache.
    pub hash: String,
}

/// A repository, at one commit.
pub struct Client<'a> {
    hub: &'a Hub,
    repository: &'a str,
    agent: ureq::Agent,
    pub commit: String,
}

impl<'a> Client<'a> {
    pub fn connect(hub: &'a Hub, repository: &'a str, revision: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT))
            .user_agent(concat!("rorqual/", env!("CARGO_PKG_VERSION")));
        let mut client = Self {
            hub,
            repository,
            agent: agent.build().into(),
            commit: String::new(),
        };
        let url = format!(
            "{}/api/models/{repository}/revision/{revision}",
            hub.endpoint
        );
        client.commit = hash(json::<Revision>(client.send(client.get(&url))?)?.sha)?;
        Ok(client)
    }

    pub fn files(&self) -> Result<Vec<RemoteFile>> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
            oid: String,
            lfs: Option<Lfs>,
        }
        #[derive(Deserialize)]
        struct Lfs {
            oid: String,
        }
        let api = format!("{}/api/models/{}", self.hub.endpoint, self.repository);
        let mut query = "recursive=true".to_owned();
        let mut files = Vec::new();
        for _ in 0..MAX_LISTING_PAGES {
            let page = self.send(self.get(&format!("{api}/tree/{}?{query}", self.commit)))?;
            let link = page.headers().get("link").and_then(|it| it.to_str().ok());
            let next = link.and_then(next_query).map(str::to_owned);
            for entry in json::<Vec<Entry>>(page)? {
                let inside = |part| matches!(part, Component::Normal(_));
                if entry.r#type == "file" && Path::new(&entry.path).components().all(inside) {
                    files.push(RemoteFile {
                        path: entry.path,
                        size: entry.size,
                        hash: entry.lfs.map_or(entry.oid, |lfs| lfs.oid),
                    });
                }
            }
            match next {
                Some(next) => query = next,
                None => break,
            }
        }
        Ok(files)
    }

    /// A file's bytes from `start` on, and where they really begin: a server may ignore the range.
    pub fn read(&self, file: &RemoteFile, start: u64) -> Result<(u64, impl Read + use<>)> {
        let (endpoint, repository) = (&self.hub.endpoint, self.repository);
        let path = utf8_percent_encode(&file.path, ESCAPED);
        let request = self.get(&format!(
            "{endpoint}/{repository}/resolve/{}/{path}",
            self.commit
        ));
        let response = self.send(request.header("Range", format!("bytes={start}-")))?;
        let start = if response.status() == 206 { start } else { 0 };
        Ok((
            start,
            response.into_body().into_reader().take(file.size - start),
        ))
    }

    fn get(&self, url: &str) -> Request {
        let request = self.agent.get(url);
        match &self.hub.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn send(&self, request: Request) -> Result<Response> {
        let endpoint = &self.hub.endpoint;
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => format!(
                "there is no such file or folder here, and {endpoint} answered {status}. Check \
                 the name; for a private or gated model, set HF_TOKEN"
            ),
            ureq::Error::StatusCode(status) => {
                format!("{endpoint} answered {status}. Try again later")
            }
            ureq::Error::Http(_) => "the request is not valid. Check HF_TOKEN and HF_ENDPOINT".into(),
            error => format!("{endpoint} cannot be reached ({error}). Check the connection, or name a local file or folder"),
        })
    }
}

/// Hashes become file names, so nothing else may pass for one.
pub fn hash(text: String) -> Result<String> {
    match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => Ok(text),
        false => Err("the hub gave no hash for its files. For a gated model, set HF_TOKEN".into()),
    }
}

/// The query of the next page in a `Link` header. Its address is left aside, since a mirror may
/// pass on the hub's own.
fn next_query(link: &str) -> Option<&str> {
    let next = link.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('?')?.1.split_once('>')?.0)
}

fn json<T: serde::de::DeserializeOwned>(response: Response) -> Result<T> {
    let text = response
        .into_body()
        .read_to_string()
        .map_err(|cause| cause.to_string())?;
    serde_json::from_str(&text)
        .map_err(|cause| format!("the hub's answer makes no sense ({cause}). Check HF_ENDPOINT"))
}
