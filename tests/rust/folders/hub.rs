//! The command line's downloads, from a small stand-in for the hub on this machine.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use twox_hash::XxHash3_64;

use super::{SHARD, assert_answers_as};
use crate::common::*;

const COMMIT: &str = "0123456789012345678901234567890123456789";

type Files = BTreeMap<String, Vec<u8>>;

fn files_in(folder: &Path) -> Files {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

fn answer(mut stream: TcpStream, files: &Files) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = request[0].split(' ').nth(1).unwrap();
    let body = if let Some((_, name)) = path.split_once(&format!("/resolve/{COMMIT}/")) {
        files[name].clone()
    } else if path.contains("/tree/") {
        let entry =
            |(name, bytes): (_, &Vec<u8>)| json!({"type": "file", "oid": "", "size": bytes.len(), "path": name});
        files.iter().map(entry).collect::<Value>().to_string().into()
    } else {
        json!({"sha": COMMIT}).to_string().into()
    };
    let (length, tag) = (body.len(), XxHash3_64::oneshot(&body));
    let headers =
        format!("Content-Length: {length}\r\nETag: \"{tag:x}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close");
    write!(stream, "HTTP/1.1 200 OK\r\n{headers}\r\n\r\n").unwrap();
    if request[0].starts_with("GET") {
        stream.write_all(&body).unwrap();
    }
}

#[test]
fn a_download_takes_the_shards_that_the_index_names_and_no_others() {
    const RENAMED: &str = "layers-1,2.safetensors";
    let mut files = files_in(&fixture("llama32"));
    let (shard, index) = (files.remove(SHARD).unwrap(), files.get_mut("model.safetensors.index.json").unwrap());
    *index = str::from_utf8(index).unwrap().replace(SHARD, RENAMED).into();
    files.extend([(RENAMED.into(), shard), ("model-fp8/model.safetensors".into(), vec![0])]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &files)));

    let (home, mut command) = (tempfile::tempdir().unwrap(), Command::new(env!("CARGO_BIN_EXE_tenon")));
    command.env_clear().env("HF_HOME", home.path()).env("HF_ENDPOINT", endpoint);
    let output = command.args(["download", "owner/model"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let folder = Path::new(str::from_utf8(&output.stdout).unwrap().trim_end());
    assert!(!folder.join("model-fp8").exists() && !folder.join("expected.safetensors").exists());
    assert_answers_as(folder, "llama32");
}
