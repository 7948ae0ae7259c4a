//! Hub names, and the GGUF files that they pick.

use std::collections::BTreeMap;

use crate::files::ShardName;
use crate::sidecar;

/// `owner/name` or `owner/name:TAG`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name<'a> {
    pub repository: &'a str,
    pub tag: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// `None` for anything that is better taken for a mistyped path.
    pub fn parse(model: &'a str) -> Option<Self> {
        let (repository, tag) = match model.split_once(':') {
            Some((repository, tag)) => (repository, Some(tag)),
            None => (model, None),
        };
        let is_word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, name) = repository.split_once('/')?;
        let is_file = [".gguf", ".safetensors", ".json"].map(|end| name.ends_with(end));
        (is_word(owner) && is_word(name) && !is_file.contains(&true))
            .then_some(Self { repository, tag })
    }

    /// What hub clients call the repository in their cache.
    pub fn folder(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }

    /// The shards of the one GGUF model among `files` that the tag picks.
    pub fn pick_gguf<'f>(
        &self,
        files: impl Iterator<Item = &'f str>,
    ) -> Result<Vec<String>, String> {
        let mut models = ggufs(files);
        // Where every name is marked, the mark says that the model has a drafter within it.
        if !models.keys().all(|stem| sidecar::is_marked(stem)) {
            let is_named = |stem| {
                self.tag
                    .is_some_and(|it| it.trim_end_matches(".gguf") == stem)
            };
            models.retain(|&stem, _| !sidecar::is_marked(stem) || is_named(stem));
        }
        // `Q2_K` is a word of `model-Q2_K`, but not of `model-Q2_K_L`.
        let words = |text: &str| format!("-{}-", text.replace(['.', '/'], "-").to_lowercase());
        let tag = self.tag.map(|tag| words(tag.trim_end_matches(".gguf")));
        let all: Vec<&str> = models.keys().copied().collect();
        let those = |fits: fn(&str, &str) -> bool| -> Vec<&str> {
            let fits = |stem: &&str| tag.as_ref().is_none_or(|tag| fits(&words(stem), tag));
            all.iter().copied().filter(fits).collect()
        };
        let (named, tagged) = (those(|a, b| a == b), those(|a, b| a.contains(b)));
        let choose = |problem: &str, choices: &[&str]| {
            let (repository, choices) = (self.repository, choices.join(", "));
            format!(
                "{problem}. Write {repository}:TAG, where TAG is all or part of one of {choices}"
            )
        };
        match (&named[..], &tagged[..]) {
            ([stem], _) | (_, [stem]) => Ok(models[stem].clone()),
            _ if all.is_empty() && tag.is_some() => {
                Err("it has no GGUF files; drop the tag".into())
            }
            _ if all.is_empty() => Err("it has neither safetensors nor GGUF files".into()),
            (_, []) => Err(choose("no file has that tag", &all)),
            (_, several) => Err(choose("several files fit", several)),
        }
    }
}

/// The shards of each GGUF among `files`, by the name that they share. Vision towers are left out.
fn ggufs<'f>(files: impl Iterator<Item = &'f str>) -> BTreeMap<&'f str, Vec<String>> {
    let mut sets = BTreeMap::new();
    for file in files.filter(|file| !file.contains("mmproj")) {
        match (file.strip_suffix(".gguf"), ShardName::parse(file)) {
            (Some(_), Some(set)) => sets.entry(set.stem).or_insert_with(|| set.all()),
            (Some(stem), None) => sets.entry(stem).or_insert(vec![file.to_owned()]),
            (None, _) => continue,
        };
    }
    sets
}

/// The shards of each GGUF among `files` that may draft for `model`, best first.
pub fn drafters<'f>(model: &str, files: impl Iterator<Item = &'f str>) -> Vec<Vec<String>> {
    let mut sets: Vec<_> = ggufs(files).into_values().collect();
    sets.retain(|shards| sidecar::is_marked(&shards[0]) && !sidecar::is_marked(model));
    sets.sort_by_cached_key(|shards| sidecar::preference(model, &shards[0]));
    sets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_names() {
        for path in [
            "m", "./a/b", "../a", "/a/b", "a/b/c", "a/", "~/a", "a/b.gguf", "a/b c",
        ] {
            assert_eq!(Name::parse(path), None, "{path}");
        }
        let name = Name::parse("an-owner/model_3.1:Q4_K_M").unwrap();
        assert_eq!(
            (name.repository, name.tag),
            ("an-owner/model_3.1", Some("Q4_K_M"))
        );
    }

    #[test]
    fn a_tag_picks_one_model() {
        let files = [
            "README.md",
            "m.Q2_K.gguf",
            "m-Q2_K_L.gguf",
            "m-F16.gguf",
            "m-BF16.gguf",
            "mmproj-F16.gguf",
            "mtp-m-F16.gguf",
            "dspark/m-Q8_0.gguf",
            "m-Q6_K.gguf",
            "m-UD-Q6_K.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
        ];
        let pick = |model| Name::parse(model).unwrap().pick_gguf(files.into_iter());
        assert_eq!(pick("a/b:q2_k").unwrap(), ["m.Q2_K.gguf"]);
        assert_eq!(pick("a/b:F16").unwrap(), ["m-F16.gguf"]);
        assert_eq!(pick("a/b:m-Q6_K.gguf").unwrap(), ["m-Q6_K.gguf"]);
        assert_eq!(
            pick("a/b:Q8_0").unwrap()[0],
            "Q8_0/m-Q8_0-00001-of-00002.gguf"
        );
        assert!(
            pick("a/b:Q6_K")
                .unwrap_err()
                .ends_with("of m-Q6_K, m-UD-Q6_K")
        );
        assert!(pick("a/b:Q4_K_M").unwrap_err().contains("m-Q2_K_L"));
        assert!(pick("a/b").unwrap_err().contains("several"));
    }
}
