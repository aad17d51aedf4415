import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { onTestFinished } from 'vitest'
import { quoteShellWord } from '../../daemon/cli/format.ts'
import { buildCliLaunch } from '../../scripts/harness/cli.ts'
import { waitUntil } from '../../scripts/harness/system.ts'

interface CliOptions {
  /** Runs the command on a pseudo-terminal, which merges stderr into `stdout`. */
  terminal?: boolean
  cwd?: string
  env?: NodeJS.ProcessEnv
}

/** Starts a CLI command whose input and output the test can access while it runs. */
export function startCli(home: string, args: string[], { terminal, cwd = '/', env = {} }: CliOptions = {}) {
  const baseEnv = {
    TERM: 'xterm',
    NO_COLOR: undefined,
    FORCE_COLOR: undefined,
    CI: undefined,
    SHELL: '/bin/sh',
  }
  const launch = buildCliLaunch(home, args, { ...baseEnv, ...env })
  const commandLine = [launch.command, ...launch.args].map(quoteShellWord).join(' ')
  const [command, commandArgs] = terminal
    ? ['script', ['-qefc', `stty cols 120; exec ${commandLine}`, '/dev/null']]
    : [launch.command, launch.args]
  const child = spawn(command, commandArgs, { cwd, env: launch.env })
  onTestFinished(() => void child.kill('SIGKILL'))
  const chunks: Buffer[] = []
  child.stdout.on('data', (chunk) => chunks.push(chunk))
  child.stderr.setEncoding('utf8').on('data', (text) => (cliProcess.stderr += text))
  const cliProcess = {
    child,
    stderr: '',
    get bytes() {
      return Buffer.concat(chunks)
    },
    get stdout() {
      return this.bytes.toString()
    },
    code: once(child, 'close').then(([code]) => code as number),
    writeInput: (text: string) => void child.stdin.write(text),
    waitForOutput: (text: string): Promise<unknown> =>
      waitUntil(() => (cliProcess.stdout + cliProcess.stderr).includes(text), text).catch((error) => {
        throw new Error(`${error.message} in:\n${cliProcess.stdout}${cliProcess.stderr}`)
      }),
  }
  return cliProcess
}

/** Control sequences: set the window title, clear the screen (8-bit CSI), carriage return, bidi override. */
export const CONTROL_SEQUENCES = 'a\x1b]0;owned\x07b\x9b2Jc\rd\u202ee'

/** Returns the control characters in `output`, excluding the CLI's own colors, line erasures and newlines. */
export function findControlCharacters(output: string): string[] {
  // oxlint-disable-next-line no-control-regex
  return output.replace(/\x1b\[(\d+m|1G|2K)|\r?\n/g, '').match(/[\p{Cc}\p{Bidi_Control}]/gu) ?? []
}
