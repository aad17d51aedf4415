import type { ClusterStatus } from '../../shared/panel.ts'
import { TableHeader } from './components.tsx'
import { useMessages } from './i18n/index.ts'

export function ClusterNodes({ cluster }: { cluster: ClusterStatus }) {
  const messages = useMessages()
  const { nodes } = messages
  return (
    <>
      <h2>{nodes.title(cluster.nodes.length)}</h2>
      {cluster.databaseProblem === undefined ? (
        <p className="sc-muted">{nodes.waiting(cluster.waitingTasks)}</p>
      ) : (
        <p className="sc-notice sc-error" role="alert">
          {nodes.databaseProblem(cluster.databaseProblem)}
        </p>
      )}
      <table className="sc-table">
        <TableHeader columns={[nodes.name, nodes.state, nodes.running, nodes.queued, nodes.version]} />
        <tbody>
          {cluster.nodes.map(({ name, state, running, slots, queued, version }) => (
            <tr key={name}>
              <td>
                {name} {name === cluster.node && <span className="sc-tag">{nodes.thisNode}</span>}
              </td>
              <td data-label={nodes.state}>{nodes.states[state]}</td>
              <td data-label={nodes.running}>
                {running} / {slots}
              </td>
              <td data-label={nodes.queued}>{messages.formatCount(queued)}</td>
              <td data-label={nodes.version}>{version}</td>
            </tr>
          ))}
        </tbody>
      </table>
    </>
  )
}
