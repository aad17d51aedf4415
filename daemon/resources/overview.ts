import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import { dshListTools, modelList, presetList } from '../tools/catalogs.ts'
import { createNameSchema } from '../tools/fields.ts'
import { buildGuide, GUIDE_SECTIONS } from '../tools/guide.ts'
import { dshStatus } from '../tools/status.ts'
import { defineResource, delegateToTool, type Resource } from './define.ts'

type Status = Awaited<ReturnType<typeof dshStatus.handler>>

/** The resource has the `fields` of the `dsh_status` result, or the whole result if `fields` is omitted. */
const defineStatus = (path: string, description: string, fields?: (keyof Status)[]) =>
  defineResource({
    uri: `dsh://${path}`,
    description,
    getTopics: () => ['tasks', 'sessions', 'clients'],
    async handler(_variables, context) {
      const status = await delegateToTool(dshStatus, {}, context)
      return fields ? Object.fromEntries(fields.map((field) => [field, status[field]])) : status
    },
  })

export const overviewResources: Resource[] = [
  defineStatus('status', 'Whether dsh is up, where you may work, and your queue.'),
  defineStatus('status/config', 'Defaults, limits and roots.', ['name', 'version', 'config']),
  defineStatus('status/stats', 'Uptime and counters.', [
    'listening',
    'endpoint',
    'startedAt',
    'uptimeMs',
    'stats',
  ]),
  defineStatus('status/connections', "Your token's MCP sessions.", ['connections']),
  defineResource({
    uri: 'dsh://guide',
    description: 'How to delegate work here.',
    mimeType: 'text/markdown',
    handler: (_variables, { config }) => ({ text: buildGuide('all', config()) }),
  }),
  defineResource({
    uri: 'dsh://guide/{section}',
    name: 'guide section',
    description: `One of ${GUIDE_SECTIONS.join(', ')}.`,
    mimeType: 'text/markdown',
    input: z.strictObject({ section: z.enum(GUIDE_SECTIONS) }),
    handler: ({ section }, { config }) => ({ text: buildGuide(section, config()) }),
  }),
  defineResource({
    uri: 'dsh://tools',
    description: 'The tools that a dsh agent has.',
    handler: (_variables, context) => delegateToTool(dshListTools, {}, context),
  }),
  defineResource({
    uri: 'dsh://models',
    description: 'Providers, models and the defaults.',
    handler: (_variables, context) => delegateToTool(modelList, {}, context),
  }),
  defineResource({
    uri: 'dsh://models/{provider}',
    name: 'provider',
    description: "One provider's models.",
    input: z.strictObject({ provider: createNameSchema() }),
    async handler({ provider }, context) {
      const { providers } = await delegateToTool(modelList, {}, context)
      const match = providers.find(({ id }) => id.toLowerCase() === provider.toLowerCase())
      if (match) return match
      throw new AppError('not_found', `unknown provider ${quoteValue(provider)}. See dsh://models.`)
    },
  }),
  defineResource({
    uri: 'dsh://presets',
    description: 'The agent presets that a new session can have.',
    async handler(_variables, context) {
      const { categories: _categories, ...list } = await delegateToTool(
        presetList,
        { only: 'preset' },
        context,
      )
      return { ...list, total: 'presets' in list ? list.presets.length : 0 }
    },
  }),
]
