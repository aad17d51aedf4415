import { useId, useState, type FormEvent } from 'react'
import {
  getPanelUrl,
  SETTING_FIELDS,
  type Problem,
  type Setting,
  type SettingField,
  type SettingsView,
} from '../../shared/panel.ts'
import { Button, ErrorMessage } from './components.tsx'
import { useDaemon, useMutation, useQuery } from './daemon-client.ts'
import { useDraft } from './drafts.ts'
import { useEnvironment } from './environment.tsx'
import { useMessages } from './i18n/index.ts'

/** Text to save, or null to reset the field. */
type Edit = string | null

interface Draft {
  /** The settings revision at the time of the first edit. */
  revision?: string
  edits: Partial<Record<SettingField, Edit>>
}

export function Settings({ endpoint }: { endpoint: string }) {
  const { value, problem } = useQuery('settings', {})
  return value ? <SettingsForm settings={value} endpoint={endpoint} /> : <ErrorMessage problem={problem} />
}

function SettingsForm({ settings, endpoint }: { settings: SettingsView; endpoint: string }) {
  const messages = useMessages()
  const { isEmbedded, tokenStore } = useEnvironment()
  const { callDaemon, counters } = useDaemon()
  const { runMutation, busy, problem, clearProblem } = useMutation(callDaemon)
  const [draft, setDraft] = useDraft<Draft>('settings', { edits: {} })
  const [isSaved, setSaved] = useState(false)
  const { edits } = draft
  const isDirty = SETTING_FIELDS.some((field) => edits[field] !== undefined)
  // After a `stale` error, the next save uses the current revision and overwrites it.
  const revision = (isDirty && problem?.code !== 'stale' && draft.revision) || settings.revision

  const replaceEdits = (nextEdits: Draft['edits']) => {
    setDraft({ revision, edits: nextEdits })
    setSaved(false)
    clearProblem()
  }
  const saveSettings = async (event: FormEvent) => {
    event.preventDefault()
    const set = SETTING_FIELDS.flatMap((field) => {
      const value = edits[field]
      return typeof value === 'string' ? [{ field, value }] : []
    })
    const reset = SETTING_FIELDS.filter((field) => edits[field] === null)
    setDraft({ revision, edits })
    const result = await runMutation('save', { revision, set, reset })
    if (!result) return
    if (!isEmbedded && result.endpoint !== endpoint) {
      // Any local user can now bind the old address, so no tab may send the token there.
      tokenStore.writeToken(undefined)
      location.assign(getPanelUrl(result.endpoint))
    }
    setDraft({ edits: {} })
    setSaved(true)
  }
  return (
    <form className="sc-stack sc-narrow" onSubmit={(event) => void saveSettings(event)}>
      {SETTING_FIELDS.map((field) => (
        <Field
          key={field}
          field={field}
          setting={settings.fields[field]}
          edit={edits[field]}
          busy={busy}
          problem={problem?.field === field ? problem : undefined}
          onEdit={(edit) =>
            replaceEdits({ ...edits, [field]: edit === settings.fields[field].value ? undefined : edit })
          }
        />
      ))}
      <ErrorMessage problem={problem?.field ? undefined : problem} />
      <div className="sc-row">
        <span className="sc-muted sc-grow" aria-live="polite">
          {isSaved && (counters.listening ? messages.saved : messages.savedWhileStopped)}
        </span>
        <Button disabled={!isDirty || busy} onClick={() => replaceEdits({})}>
          {messages.discard}
        </Button>
        <Button variant="primary" type="submit" disabled={!isDirty || busy}>
          {messages.save}
        </Button>
      </div>
    </form>
  )
}

interface FieldProps {
  field: SettingField
  setting: Setting
  edit: Edit | undefined
  busy: boolean
  problem: Problem | undefined
  onEdit: (edit: Edit) => void
}

function Field({ field, setting: { value, source, locked }, edit, busy, problem, onEdit }: FieldProps) {
  const messages = useMessages()
  const id = useId()
  const { label, hint } = messages.fields[field]
  const isSecret = field === 'authToken'
  const placeholder = isSecret ? (source === 'default' ? messages.tokenUnset : messages.tokenSet) : undefined
  return (
    <fieldset className="sc-stack sc-field" aria-label={label}>
      <div className="sc-row">
        <label htmlFor={id} className="sc-grow">
          {label}
        </label>
        {source !== 'default' && <span className="sc-tag">{messages.source[source]}</span>}
        {source === 'panel' && edit !== null && (
          <Button disabled={busy} onClick={() => onEdit(null)}>
            {messages.reset}
          </Button>
        )}
      </div>
      <input
        id={id}
        type={isSecret ? 'password' : 'text'}
        inputMode={field === 'port' ? 'numeric' : undefined}
        autoComplete={isSecret ? 'new-password' : 'off'}
        spellCheck={false}
        disabled={locked}
        readOnly={busy}
        aria-invalid={problem !== undefined}
        placeholder={edit === null ? messages.willReset : placeholder}
        value={edit === null ? '' : (edit ?? value)}
        onChange={({ target }) => onEdit(target.value)}
      />
      <ErrorMessage problem={problem} />
      <p className="sc-muted">{!isSecret && edit !== undefined ? messages.currentValue(value) : hint}</p>
    </fieldset>
  )
}
