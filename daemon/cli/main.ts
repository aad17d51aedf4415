import { command as bundle } from './commands/bundle.ts'
import { command as call } from './commands/call.ts'
import { apply, diff, discard, revert } from './commands/changes.ts'
import { command as cluster } from './commands/cluster.ts'
import { command as connect } from './commands/connect.ts'
import { command as doctor } from './commands/doctor.ts'
import { command as file } from './commands/file.ts'
import { command as init } from './commands/init.ts'
import { answer, approve, deny } from './commands/prompts.ts'
import { cancel, retry, run, update, wait } from './commands/run.ts'
import { command as serve } from './commands/serve.ts'
import { command as service } from './commands/service.ts'
import { sessions, tail } from './commands/sessions.ts'
import { command as status } from './commands/status.ts'
import { command as stdio } from './commands/stdio.ts'
import { audit, backup } from './commands/store.ts'
import { command as tasks } from './commands/tasks.ts'
import { command as token } from './commands/token.ts'
import { command as ui } from './commands/ui.ts'
import { command as up } from './commands/up.ts'
import { command as usage } from './commands/usage.ts'
import { runCli } from './program.ts'

// Listed in `--help` order.
void runCli({
  'Set up:': [up, serve, connect, init, stdio, service, bundle, doctor],
  'Work:': [run, wait, approve, deny, answer, cancel, retry, diff, file, apply, update, revert, discard],
  'Inspect:': [ui, status, tasks, sessions, tail, usage, audit],
  'Administer:': [token, cluster, backup, call],
})
