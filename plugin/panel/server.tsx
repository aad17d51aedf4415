import type { Status } from '../../shared/panel.ts'
import { Button, CopyButton, DescriptionList, ErrorMessage, TableHeader } from './components.tsx'
import { escapeControlCharacters } from './control-characters.ts'
import { useDaemon, useMutation, useQuery } from './daemon-client.ts'
import { useEnvironment } from './environment.tsx'
import { useMessages } from './i18n/index.ts'
import { ClusterNodes } from './nodes.tsx'

function ListenerSwitch() {
  const messages = useMessages()
  const { callDaemon, counters } = useDaemon()
  const setting = useQuery('settings', {}).value?.fields.http
  const { runMutation, busy, problem } = useMutation(callDaemon)
  const { listening } = counters
  if (!setting) return null
  return (
    <>
      <div className="sc-row">
        <Button
          variant={listening ? 'default' : 'primary'}
          disabled={busy || setting.locked}
          onClick={() => void runMutation('listen', { on: !listening })}
        >
          {listening ? messages.stop : messages.start}
        </Button>
        {setting.locked && <span className="sc-tag">{messages.source[setting.source]}</span>}
        {listening && <span className="sc-muted">{messages.stopHint}</span>}
      </div>
      <ErrorMessage problem={problem} />
    </>
  )
}

export function ServerStatus({ status }: { status: Status }) {
  const messages = useMessages()
  const { serverFields, clients } = messages
  const { isEmbedded } = useEnvironment()
  const { version, uptimeMs } = useDaemon().counters
  const formatAge = (time: number) => messages.ago(messages.formatDuration(Date.now() - time))
  return (
    <>
      <CopyButton text={status.endpoint} />
      {/* The daemon's own page could not start the listener again. */}
      {isEmbedded && <ListenerSwitch />}
      <DescriptionList
        items={[
          [serverFields.version, `${version} · ${messages.up(messages.formatDuration(uptimeMs))}`],
          [serverFields.model, status.model ?? serverFields.dshDefault],
          [serverFields.preset, status.preset],
          [serverFields.auth, serverFields.tokenRequired(status.tokenName)],
          ['TLS', serverFields.tls[status.tls]],
          [serverFields.storage, status.encrypted ? serverFields.encrypted : serverFields.plain],
          [serverFields.agents, String(status.liveAgents)],
          [
            serverFields.sessionTtl,
            status.sessionTtlMs > 0 ? messages.formatDuration(status.sessionTtlMs) : serverFields.noLimit,
          ],
        ]}
      />
      {status.cluster && <ClusterNodes cluster={status.cluster} />}
      <h2>{clients.title(status.clientCount)}</h2>
      {status.clients.length === 0 ? (
        <p className="sc-empty">{clients.none}</p>
      ) : (
        <table className="sc-table">
          <TableHeader
            columns={[clients.agent, clients.session, clients.connected, clients.active, clients.requests]}
          />
          <tbody>
            {status.clients.toReversed().map((client) => (
              <tr key={client.sessionId}>
                <td>{escapeControlCharacters(client.userAgent)}</td>
                <td>
                  <code>{client.sessionId.slice(0, 8)}</code>
                </td>
                <td data-label={clients.connected}>{formatAge(client.connectedAt)}</td>
                <td data-label={clients.active}>{formatAge(client.lastActivity)}</td>
                <td data-label={clients.requests}>{messages.formatCount(client.requests)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {status.clientCount > status.clients.length && (
        <p className="sc-muted">{clients.newest(status.clients.length)}</p>
      )}
    </>
  )
}
