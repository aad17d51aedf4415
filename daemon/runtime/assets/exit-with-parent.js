// Preloaded into child processes that have an IPC channel. The kernel closes the channel whenever the parent
// exits, including on SIGKILL, and the child then sends itself SIGTERM.

const GRACE_MS = 10_000

function terminateProcess() {
  // A write error on the parent's closed pipes must not abort the shutdown.
  for (const stream of [process.stdout, process.stderr]) stream.on('error', () => {})
  setTimeout(() => process.kill(process.pid, 'SIGKILL'), GRACE_MS).unref()
  process.kill(process.pid, 'SIGTERM')
}

if (process.connected) {
  process.once('disconnect', terminateProcess)
  process.channel.unref()
} else if (process.connected === false) {
  terminateProcess()
}
