//! The chat, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Child;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};
use rorqual_tiny::Tiny;

use crate::fixtures::{Folder, command};

/// A chat that hangs fails its test after this long.
const PATIENCE_MS: u16 = 60_000;

struct Chat {
    child: Child,
    terminal: File,
}

impl Chat {
    fn open(folder: &Folder, flags: &str) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let side = || pty.slave.try_clone().unwrap();
        let mut command = command("run", folder.model(), flags, "");
        command.stdin(side()).stdout(side()).stderr(side());
        // A session of its own keeps the chat off the terminal that runs the tests.
        // SAFETY: `setsid` is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
        Self {
            child: command.env("TERM", "xterm").spawn().unwrap(),
            terminal: pty.master.into(),
        }
    }

    /// The screen's next output, through `text`.
    fn read_to(&mut self, text: &str) -> String {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            let mut byte = [0];
            let mut waiting = [PollFd::new(self.terminal.as_fd(), PollFlags::POLLIN)];
            let read = poll(&mut waiting, PATIENCE_MS) != Ok(0)
                && self.terminal.read_exact(&mut byte).is_ok();
            assert!(read, "no {text:?} in {:?}", String::from_utf8_lossy(&seen));
            seen.extend(byte);
        }
        String::from_utf8_lossy(&seen).into()
    }

    fn type_keys(&mut self, keys: &str) {
        self.read_to("> ");
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }

    /// The line that closes the next reply.
    fn summary(&mut self) -> String {
        let screen = self.read_to("tokens/s") + &self.read_to("\r\n");
        screen.rsplit_once("prompt ").unwrap().1.into()
    }
}

impl Drop for Chat {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

#[test]
fn ctrl_c_stops_a_reply_and_keeps_the_chat() {
    let folder = Folder::new(Tiny::Flash);
    let mut chat = Chat::open(&folder, "--seed 1");
    for _ in 0..2 {
        chat.type_keys("half a line\x03");
        chat.read_to("\r\n");
        chat.type_keys("hello\r");
        chat.read_to("[thinking]");
        kill(Pid::from_raw(chat.child.id() as i32), Signal::SIGINT).unwrap();
        let summary = chat.summary();
        assert!(summary.ends_with("; stopped\r\n"), "{summary}");
    }
    chat.type_keys("\x04");
    // Some systems end a process only once its terminal has been read.
    chat.terminal.read_to_end(&mut Vec::new()).ok();
    assert!(chat.child.wait().unwrap().success());
}

#[test]
fn turns_build_on_each_other_and_a_long_one_is_only_refused() {
    let folder = Folder::new(Tiny::Flash);
    let mut chat = Chat::open(&folder, "--seed 1 --no-think --max-tokens 2 --context 40");
    chat.type_keys("hello\r");
    assert!(chat.summary().starts_with("9 tokens at"));
    chat.type_keys(&format!("{}\r", "a".repeat(30)));
    chat.read_to("more than the context of 40");
    chat.type_keys("more\r");
    let summary = chat.summary();
    assert!(summary.contains("more reused"), "{summary}");
    chat.type_keys("/clear\r");
    chat.read_to("\r\n");
    chat.type_keys("hello\r");
    assert!(chat.summary().starts_with("1 tokens (8 more reused)"));
}
