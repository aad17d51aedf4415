// Checks of the config, and of the defaults and webhooks that it names.
import { existsSync } from 'node:fs'
import { isDeepStrictEqual } from 'node:util'
import type { Catalog } from '../../../shared/catalog.ts'
import { expandPath } from '../../../shared/home.ts'
import { getErrorMessage } from '../../../shared/errors.ts'
import { resolveRealPath } from '../../auth/directory-resolver.ts'
import { formatCount } from '../../utils/text.ts'
import { getConfigPath } from '../../config/layers.ts'
import { loadConfig } from '../../config/load.ts'
import { selectById, resolveModel } from '../../sessions/models.ts'
import { Outbox } from '../../webhooks/outbox.ts'
import { decodeSigningKey, readWebhookSecret } from '../../webhooks/receivers.ts'
import { withDaemonClient } from '../client/daemon-client.ts'
import { validateStartupConfig } from '../startup-checks.ts'
import { readStoreRows } from '../store-access.ts'
import { createFailure, createPass, createWarning, type CheckContext, type Finding } from './finding.ts'

/** The minimum of Standard Webhooks. */
const MIN_SIGNING_KEY_BYTES = 24

export async function checkConfig(context: CheckContext): Promise<Finding[]> {
  const { home, status } = context
  context.config = loadConfig({ home }).config
  // A running daemon may have flags and credentials that are not in the config file.
  const workspaceRoots = status?.config.workspaceRoots ?? context.config.workspaceRoots
  const isCredential = (file: string) =>
    status !== undefined && !file.includes('/') && !existsSync(expandPath(file, home))
  await validateStartupConfig({ ...context.config, workspaceRoots }, home, isCredential)
  const fileRoots = context.config.workspaceRoots.map(resolveRealPath)
  if (!status || fileRoots.length === 0 || isDeepStrictEqual(new Set(fileRoots), new Set(workspaceRoots)))
    return [createPass('The config is valid.')]
  return [
    createWarning(
      `Its roots are ${fileRoots.join(', ')}, but the daemon runs with others.`,
      `Reload the daemon (\`kill -HUP ${status.pid}\`), or restart it. If it was started with --root, omit that flag.`,
    ),
  ]
}

/** Resolves the default model and preset as the daemon does for a task that specifies neither. */
export async function checkDefaults({ home, status }: CheckContext): Promise<Finding[]> {
  if (status?.host.state !== 'up') return []
  const [models, { presets }] = await withDaemonClient((sidecar) =>
    Promise.all([sidecar.call('model_list'), sidecar.call('preset_list', { only: 'preset' })]),
  )
  // The only catalog fields that `resolveModel` reads.
  const catalog = {
    providers: models.providers,
    defaults: { model: models.default ?? undefined },
  } as unknown as Catalog
  const requestedModel = Object.fromEntries(
    Object.entries(models.config).filter(([, value]) => value !== null),
  )
  const checkDefault = (check: string, keys: string, resolve: () => string) => {
    try {
      return { check, ...createPass(resolve()) }
    } catch (error) {
      const fix = `Correct ${keys} in ${getConfigPath(home)}, then send the daemon SIGHUP.`
      const message = `Tasks that specify no ${check} fail: ${getErrorMessage(error)}`
      return { check, ...createFailure(message, fix) }
    }
  }
  return [
    checkDefault(
      'model',
      'provider, model or reasoningEffort',
      () => resolveModel(requestedModel, catalog).model,
    ),
    checkDefault('preset', 'preset', () => selectById('preset', status.config.preset, presets).id),
  ]
}

export async function checkWebhooks(context: CheckContext): Promise<Finding[]> {
  const deliveryFindings = await readStoreRows((store) => checkDeliveries(new Outbox(store)))
  return [...checkSigningKeys(context), ...deliveryFindings]
}

function checkDeliveries(outbox: Outbox): Finding[] {
  const disabledReceivers = outbox.listDisabledReceivers()
  const failingReceivers = outbox
    .listBacklogs()
    .filter(({ receiver, attempts }) => attempts > 0 && !disabledReceivers.includes(receiver))
  return [
    ...disabledReceivers.map((receiver) =>
      createWarning(
        `${receiver} is disabled, because it responded with HTTP 410.`,
        'Remove it from webhooks, or repair it. Then send the daemon SIGHUP.',
      ),
    ),
    ...failingReceivers.map(({ receiver, count, attempts }) =>
      createWarning(
        `${receiver} has ${formatCount(count, 'undelivered webhook')}, after ${formatCount(attempts, 'failed attempt')}.`,
        "Repair the receiver, or its url or secret; the daemon's log has the cause. SIGHUP retries immediately.",
      ),
    ),
  ]
}

function checkSigningKeys({ config, home }: CheckContext): Finding[] {
  return config.webhooks.flatMap((webhook, index) => {
    let secret
    try {
      secret = readWebhookSecret(webhook, home)
    } catch {
      // The file is a systemd credential, or `checkConfig` has reported the error.
    }
    if (!secret || decodeSigningKey(secret).length >= MIN_SIGNING_KEY_BYTES) return []
    return createWarning(
      `The secret of webhooks.${index} is shorter than ${MIN_SIGNING_KEY_BYTES} bytes, the minimum of Standard Webhooks.`,
      `Replace it on both sides with the output of \`openssl rand -hex ${MIN_SIGNING_KEY_BYTES}\`.`,
    )
  })
}
