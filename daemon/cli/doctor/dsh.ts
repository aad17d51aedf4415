// Checks of dsh, from the daemon's status or, if the daemon is down, from local files.
import { existsSync, globSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { formatCliCommand, NAME, getPackagePath } from '../../utils/package.ts'
import { getConfigPath } from '../../config/layers.ts'
import { hasModelKey, describeModelKeyFix } from '../../runtime/checks.ts'
import manifest from '../../runtime/assets/package.json' with { type: 'json' }
import { getUserDshHome } from '../home.ts'
import { describeOutage, describeOutageFix } from '../outages.ts'
import { createFailure, createNote, createPass, createWarning, type CheckContext } from './finding.ts'

const PINNED_VERSION = manifest.dependencies['@deepseek-ai/dsh']

export function checkDsh({ status }: CheckContext) {
  if (!status) return []
  const { state, version, reason = '', errorCode, missing } = status.host
  const upHint = `\`${formatCliCommand('up')}\` runs dsh ${PINNED_VERSION}`
  if (state !== 'up') {
    const fix =
      errorCode === 'dsh_unsupported'
        ? `Use a dsh that has it: ${upHint}. Tasks stay queued.`
        : `Start your dsh with the plugin and the same DSH_SIDECAR_HOME; or ${upHint} for you, and prints the cause of a failure. Tasks stay queued.`
    return createFailure(`dsh is down: ${reason}.`, fix)
  }
  const features = missing
    ? createWarning(
        `dsh ${version} lacks ${missing.join(', ')}; calls that need them are rejected.`,
        `For every feature, ${upHint}.`,
      )
    : createPass('dsh has every API that the plugin uses.')
  return [
    version === PINNED_VERSION
      ? createPass(`${version} is attached.`)
      : createWarning(
          `${version} is attached, a version that has not been tested.`,
          `If something fails, ${upHint}.`,
        ),
    { check: 'features', ...features },
  ]
}

export function checkBundle({ home, status }: CheckContext) {
  const strayKeys = status?.host.strayKeys
  if (strayKeys) {
    return createWarning(
      `The plugin's row in dsh has keys that are ignored there: ${strayKeys.join(', ')}.`,
      `Move them to ${getConfigPath(home)}.`,
    )
  }
  if (status?.host.state === 'up') return createPass('dsh has loaded the plugin.')
  if (!existsSync(getPackagePath('dist/plugin.js')))
    return createFailure('This installation has no plugin.', `Install ${NAME} again.`)
  const dshHome = getUserDshHome()
  const profiles = globSync('*/package.json', { cwd: join(dshHome, 'profiles') })
    .filter((path) => readFileSync(join(dshHome, 'profiles', path), 'utf8').includes(`"${NAME}"`))
    .map(dirname)
  if (profiles.length > 0)
    return createPass(`The plugin is in these profiles of ${dshHome}: ${profiles.join(', ')}.`)
  return createNote(
    `No profile of ${dshHome} has the plugin. \`up\` needs none.`,
    `For your own dsh, run \`${formatCliCommand('bundle add')}\`.`,
  )
}

export function checkModelKey({ home, status }: CheckContext) {
  const fix = describeModelKeyFix(home)
  const hasKey = status?.host.state === 'up' ? status.host.modelKey : undefined
  if (hasKey) return createPass('dsh has a key for its default model.')
  if (hasKey === false) return createFailure('dsh has no key for its default model, so tasks are held.', fix)
  return hasModelKey(home)
    ? createPass('A model key is set for `up`.')
    : createWarning('No model key was found, and dsh could not be queried.', fix)
}

export function checkProviders({ status }: CheckContext) {
  return (status?.outages ?? []).map((outage) =>
    (outage.needsOperator ? createFailure : createWarning)(
      describeOutage(outage),
      `${describeOutageFix(outage)} Its tasks are held, and then continue.`,
    ),
  )
}
