import { Command } from 'commander'
import { getSidecarHome, getBridgeSocketPath } from '../../../shared/home.ts'
import { formatCount } from '../../utils/text.ts'
import { Config } from '../../config/schema.ts'
import { fetchStatus } from '../client/daemon-client.ts'
import { checkCluster } from '../doctor/cluster.ts'
import { checkBundle, checkDsh, checkModelKey, checkProviders } from '../doctor/dsh.ts'
import {
  createErrorFinding,
  createPass,
  createWarning,
  type CheckContext,
  type Finding,
} from '../doctor/finding.ts'
import { checkCertificates, checkGit, checkRoots, checkSandbox } from '../doctor/machine.ts'
import { checkConfig, checkDefaults, checkWebhooks } from '../doctor/settings.ts'
import {
  checkHome,
  checkSecrets,
  checkTokenLength,
  checkTokenExposure,
  checkUserManager,
  checkWebUi,
} from '../doctor/security.ts'
import { checkStorage } from '../doctor/storage.ts'
import { formatExamples, type JsonOption } from '../options.ts'
import { printLine, printJson, applyStyle, type Style } from '../output.ts'
import { describeVersionMismatch } from '../../utils/package.ts'
import { formatTable } from '../table.ts'

type Check = (context: CheckContext) => Finding | Finding[] | Promise<Finding | Finding[]>

/** The first two checks populate the context for the others. An exception is reported as a failure. */
const CHECKS: Record<string, Check> = {
  async daemon(context) {
    const status = (context.status = await fetchStatus())
    const mismatch = describeVersionMismatch(status)
    if (mismatch) return createWarning(mismatch, 'Restart it, and dsh.')
    return createPass(
      `${status.version}, ${status.listening ? `at ${status.endpoint}` : 'with the MCP listener off'}`,
    )
  },
  config: checkConfig,
  // Always passes, because the entry script exits on an unsupported Node version.
  node: () => createPass(process.versions.node),
  socket: ({ home }) => createPass(getBridgeSocketPath(home)),
  dsh: checkDsh,
  bundle: checkBundle,
  'model key': checkModelKey,
  provider: checkProviders,
  defaults: checkDefaults,
  sandbox: checkSandbox,
  git: checkGit,
  roots: checkRoots,
  certificates: checkCertificates,
  webhooks: checkWebhooks,
  home: checkHome,
  storage: checkStorage,
  cluster: checkCluster,
  secrets: checkSecrets,
  'short tokens': checkTokenLength,
  'web UI': checkWebUi,
  systemd: checkUserManager,
  tokens: checkTokenExposure,
}

const STYLES: Record<Finding['level'], Style> = { ok: 'green', note: 'cyan', warn: 'yellow', fail: 'red' }

export const command = new Command('doctor')
  .description('check the installation and config, and print the fix for each finding')
  .option('--json', 'print JSON')
  .addHelpText('after', '\nThe exit code is 1 if a check fails. Warnings and notes leave it 0.')
  .addHelpText('after', formatExamples('doctor', 'doctor --json'))
  .action(async ({ json }: JsonOption) => {
    const findings = await runChecks()
    const { fail: failures = [], warn: warnings = [] } = Object.groupBy(findings, ({ level }) => level)
    if (failures.length > 0) process.exitCode = 1
    if (json) return printJson({ ok: failures.length === 0, findings })
    const rows = findings.flatMap(({ level, check, message, fix }) => [
      [applyStyle(STYLES[level], level), check, message],
      ...(fix ? [['', '', applyStyle('dim', `Fix: ${fix}`)]] : []),
    ])
    console.log(formatTable(rows))
    printLine(`\n${formatCount(failures.length, 'failure')}, ${formatCount(warnings.length, 'warning')}.`)
  })

async function runChecks() {
  const context: CheckContext = { home: getSidecarHome(), config: Config.parse({}), status: undefined }
  const findings: (Finding & { check: string })[] = []
  for (const [name, check] of Object.entries(CHECKS)) {
    try {
      for (const finding of [await check(context)].flat()) findings.push({ check: name, ...finding })
    } catch (error) {
      const failure = { check: name, ...createErrorFinding(error) }
      // An invalid config causes the same error in every check that reads it.
      if (!findings.some(({ message }) => message === failure.message)) findings.push(failure)
    }
  }
  return findings
}
